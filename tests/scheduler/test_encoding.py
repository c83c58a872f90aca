"""Steps that encode images, on a clock that moves by a simulated machine's costs."""

import random
from itertools import pairwise

import pytest

from octavo.common.image_input import ImageInput
from octavo.scheduler import encoding
from octavo.scheduler.encoding_task import EncodingProgress
from octavo.scheduler.step import ChunkResult
from tests.scheduler.rig import Rig

GAP, STEP_SECONDS, SPEED, SLICE = 0.2, 0.02, 1000, 10


class Machine(Rig):
    """An image takes `SLICE` work for each token. No chunk may read one that its sequence does not hold."""

    def __init__(self, **settings):
        super().__init__(**{"blocks": 600, "gap": GAP, **settings})
        self.work, self.most_held, self.token_times = 0, 0, []
        # By sequence and image: the slices done.
        self.held = {}
        self.broken = set()
        run_tokens = self.executor._run_oldest

        def run():
            step = self.executor._in_flight[0][0]
            if step.encoding is not None:
                self.executor._in_flight.popleft()
                self.executor.before_step(step)
                return [ChunkResult(encoded=self._encode(step.encoding))]
            for chunk in step.chunks:
                for image in self._images(chunk.sequence_id, chunk.start, chunk.start + len(chunk.token_ids)):
                    assert self.held[chunk.sequence_id, image] == image.length
            self.time += STEP_SECONDS
            self.token_times.append(self.time)
            return run_tokens()

        self.executor._run_oldest = run

    def add_image(self, length, before=3, max_tokens=2, digest=b"a", **settings):
        image = ImageInput(digest, before, length, None, ())
        return self.add([1] * before + [2] * length + [3] * 5, max_tokens, images=(image,), **settings)

    def _images(self, sequence_id, start, end):
        images = self.sequences[sequence_id].inputs.images
        return [image for image in images if start < end and image.start < end and start < image.end]

    def _encode(self, task):
        starts = {span.sequence_id: span.start for span in task.spans}
        self.held = {key: done for key, done in self.held.items() if key[1].end > starts.get(key[0], key[1].end)}
        for span in task.spans:
            for image in self._images(*span):
                self.held.setdefault((span.sequence_id, image), 0)
        self.most_held = max(self.most_held, sum(image.length for _, image in self.held))
        left = most = max(1, int(task.work / SLICE))
        for key, done in self.held.items():
            self.held[key] += (count := min(left, key[1].length - done))
            left -= count
        self.work += (work := (most - left) * SLICE)
        self.time += work / SPEED
        ends = []
        for sequence_id, start, _ in task.spans:
            images = self._images(sequence_id, start, 10**9)
            lacking = [max(start, own.start) for own in images if self.held.get((sequence_id, own)) != own.length]
            ends.append("bad image" if sequence_id in self.broken else min(lacking, default=images[-1].end))
        return EncodingProgress(work, ends)

    @property
    def encoding_steps(self):
        return [step for step in self.executor.steps if step.encoding]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stream_keeps_its_gap_while_an_image_of_five_seconds_is_encoded(depth):
    machine = Machine(depth=depth)
    stream, sequence = machine.add([9], 200), machine.add_image(500)
    while not sequence.is_finished:
        machine.step()
    times = machine.token_times
    assert not stream.is_finished
    assert max(later - earlier for earlier, later in pairwise(times)) <= GAP + 1e-9
    assert machine.time < 5 * 1.3
    machine.finish()


def test_alone_it_takes_few_steps_and_an_abort_ends_the_work():
    machine = Machine(depth=1)
    machine.add_image(500)
    machine.finish()
    # One slice to measure the speed, and then steps of half a second.
    assert machine.work == 500 * SLICE
    assert len(machine.encoding_steps) <= 12
    sequence = machine.add_image(500, digest=b"b")
    for _ in range(3):
        machine.step()
    machine.abort(sequence.sequence_id)
    machine.finish()
    assert 500 * SLICE < machine.work <= 600 * SLICE


def test_what_the_prefix_cache_holds_is_not_encoded():
    machine = Machine()
    for _ in range(2):
        machine.add_image(100)
        machine.finish()
    assert machine.work == 100 * SLICE


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_a_failure_ends_no_sequence_of_text(is_whole_step):
    machine = Machine(depth=1)
    text, bad = machine.add([9], 20), machine.add_image(50)
    machine.step()
    machine.fail_next_step() if is_whole_step else machine.broken.add(bad.sequence_id)
    machine.finish()
    assert machine.endings == {text.sequence_id: "length", bad.sequence_id: "error"}


def test_few_encodings_wait_unread(monkeypatch):
    monkeypatch.setattr(encoding, "_MOST_UNREAD_TOKENS", 100)
    machine = Machine(budget=16)
    for number in range(8):
        machine.add_image(40, before=0, digest=bytes([number]))
    machine.finish()
    assert 100 < machine.most_held <= 200


@pytest.mark.parametrize("seed", range(12))
def test_aborts_and_preemption_at_random(seed):
    rng = random.Random(seed)
    machine = Machine(blocks=24, budget=rng.choice([8, 64]), depth=rng.choice([1, 2, 3]), runs_ahead=seed % 2)
    for _ in range(25):
        settings = {"max_tokens": rng.randint(1, 25), "priority": rng.randrange(3)}
        if rng.random() < 0.7:
            machine.add_image(
                rng.choice([1, 7, 40]), rng.choice([0, 3, 8]), digest=rng.choice([b"a", b"b"]), **settings
            )
        else:
            machine.add([rng.randrange(50)] * 5, **settings)
        for _ in range(rng.randrange(5)):
            machine.step()
        if rng.random() < 0.2:
            machine.abort(rng.randrange(len(machine.sequences)))
    machine.finish()
    assert "error" not in machine.endings.values()
