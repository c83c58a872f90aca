"""Models in which an image's tokens see each other."""

import random

import pytest

from octavo.common.image_input import ImageInput
from octavo.config.cache_layout import FullAttention, SlidingWindow, StatePool
from octavo.errors import InvalidRequestError
from tests.scheduler.rig import Rig


def image(start, length):
    return ImageInput(b"same", start, length, None, ())


@pytest.mark.parametrize("seed", range(12))
def test_no_chunk_or_hit_ends_inside_an_image(seed, monkeypatch):
    monkeypatch.setattr("octavo.scheduler.cache.states.SPACING", 4)
    rng = random.Random(seed)
    budget, groups = rng.randint(12, 20), (FullAttention(), SlidingWindow(6))
    settings = {"chunk": rng.choice([0, 3]), "gap": rng.choice([0, 0.1]), "groups": groups, "keeps_images_whole": True}
    settings["states"] = StatePool(16) if seed % 2 else None
    rig = Rig(rng.choice([14, 60]), 4, 6, budget, rng.randint(1, 2), **settings)
    for _ in range(8):
        first = image(rng.choice([0, 5]), 12)
        images = (first, image(first.end + rng.choice([0, 2]), 9))[: rng.randint(0, 2)]
        # The shortest ends in its image.
        rig.add([1] * (images[-1].end if images else 9) + [2] * rng.choice([0, 7]), 8, images=images)
        rig.step()
    rig.finish()
    for step in rig.executor.steps:
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= budget + 12
        for chunk in step.chunks:
            sequence = rig.sequences[chunk.sequence_id]
            assert not sequence.image_around(chunk.start)
            assert not sequence.image_around(chunk.start + len(chunk.token_ids))


def test_an_image_that_no_step_can_hold_is_refused():
    with pytest.raises(InvalidRequestError, match=r"17 tokens.*at most 16.*max_num_batched_tokens"):
        Rig(budget=16, keeps_images_whole=True).add(range(30), 1, images=(image(2, 17),))
