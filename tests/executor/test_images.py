"""Images across chunks, caches, preemption and failures."""

import pytest
import torch
from PIL import Image

from octavo import LLM, EngineArgs
from octavo.errors import ConfigurationError
from octavo.models.vision.gemma4 import Gemma4Tower, UnifiedTower
from octavo.models.vision.qwen import QwenTower
from octavo.models.vision.siglip import SiglipTower
from tests.support.image_prompts import greedy, image_prompt, noise, two_images
from tests.support.logits import load_worker
from tests.support.same_answer import answers
from tests.support.vision_models import KINDS, image_question

LONG_TEXT = "This opening is shared, and it is long enough to fill more than one block of the cache. "


@pytest.fixture
def encoded(monkeypatch):
    """The (digest, piece) of every call of a tower."""
    calls = []
    for tower in (QwenTower, SiglipTower, Gemma4Tower, UnifiedTower):

        def encode(self, image, piece, slice_work, original=tower.encode):
            calls.append((image.digest, piece))
            return original(self, image, piece, slice_work)

        monkeypatch.setattr(tower, "encode", encode)
    return calls


@pytest.mark.parametrize("kind", [*KINDS, "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_unified"])
@pytest.mark.slow
def test_same_answer(tiny_vision_model, kind, encoded):
    # Gemma 3's windows free so many blocks that it takes more to fill the cache.
    older_count = 3 if kind == "gemma3" else 1
    prompt, params = image_prompt(kind, two_images()), greedy(max_tokens=20 * older_count)

    def start(**settings):
        encoded.clear()
        return LLM(tiny_vision_model(kind), **{"backend": "cpu", "num_threads": 2, **settings})

    with start() as llm:
        (cold,), expected = answers(llm, prompt, params)
        pieces, length = encoded.copy(), len(cold.prompt_token_ids)
        (warm,), found = answers(llm, prompt, params)
        assert (found, warm.num_cached_tokens >= length - 64 + 48 * (kind in KINDS)) == (expected, True), (
            "on a warm prefix cache"
        )
        llm.reset_prefix_cache()
        others = ["Hello", image_prompt(kind, [noise(90, 90, seed=5)])]
        assert answers(llm, [*others, prompt], params)[1][2:] == expected, "on cached encodings, among others"
        assert len(set(encoded)) == len(encoded)

    for settings in (
        {"max_num_batched_tokens": 7, "enable_prefix_caching": False, "mm_processor_cache_gb": 0},
        {"enforce_eager": True, "block_size": 48, "num_threads": 1},
    ):
        with start(**settings) as llm:
            assert answers(llm, prompt, params)[1] == expected, settings
            assert encoded == pieces, "each piece is encoded once, however many chunks it spans"

    with start(
        num_gpu_blocks_override=-(-(length + params.max_tokens) // 16),
        enable_prefix_caching=False,
        mm_processor_cache_gb=0,
    ) as llm:
        results, found = answers(llm, [*["Hi"] * older_count, prompt], params)
        assert (found[-1:], results[-1].metrics.num_preemptions > 0) == (expected, True), "after preemption"


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_the_next_turn_encodes_nothing_and_speculation_changes_nothing(tiny_vision_model, kind, encoded):
    model, picture = tiny_vision_model(kind), image_question(noise(320, 300))
    later = [*picture, {"role": "assistant", "content": "A dog."}, {"role": "user", "content": "Why? Why? Why?"}]
    found = []
    for turns, settings in (([later], {"speculation": False}), ([picture, later], {"speculation": True})):
        encoded.clear()
        with LLM(model, backend="cpu", mm_processor_cache_gb=0, **settings) as llm:
            (result,) = [llm.chat(turn, greedy(), use_tqdm=False) for turn in turns][-1]
        found.append((list(result.outputs[0].token_ids), result.outputs[0].cumulative_logprob))
        assert len(encoded) == 1
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_hit_that_ends_inside_an_image(tiny_vision_model, kind, encoded):
    images = [noise(224, 196)]
    first, second = (image_prompt(kind, images, "So", after) for after in ("Why?", "How so?"))
    with LLM(tiny_vision_model(kind), backend="cpu", mm_processor_cache_gb=0) as llm:
        expected = answers(llm, second, greedy())[1]
        piece_count = len(encoded)
        llm.reset_prefix_cache()
        answers(llm, first, greedy())
        encoded.clear()
        (result,), found = answers(llm, second, greedy())
    assert found == expected
    assert result.num_cached_tokens >= 48
    assert [piece for _, piece in encoded][-1:] == [piece_count - 1], "the hit should end inside the image"
    assert len(encoded) <= 2


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "idefics3"])
def test_several_samples(tiny_vision_model, kind, encoded):
    prompt = image_prompt(kind, two_images())
    with LLM(tiny_vision_model(kind), backend="cpu", max_num_batched_tokens=20) as llm:
        (result,) = llm.generate(prompt, greedy(n=3, temperature=1, seed=4), use_tqdm=False)
        assert len(set(encoded)) == len(encoded)
        for index, output in enumerate(result.outputs):
            llm.reset_prefix_cache()
            (alone,) = llm.generate(prompt, greedy(temperature=1, seed=4 + index), use_tqdm=False)
            assert (output.token_ids, output.logprobs) == (alone.outputs[0].token_ids, alone.outputs[0].logprobs)


@pytest.mark.parametrize("kind", KINDS)
def test_images_share_no_cache(tiny_vision_model, kind):
    pixels = noise(32, 128).tobytes()
    images = [Image.new("RGB", (128, 128), colour) for colour in ("red", "blue")]
    images += [Image.frombytes("RGB", size, pixels) for size in ((32, 128), (128, 32))]
    prompts = [image_prompt(kind, [image], "So", LONG_TEXT) for image in images]
    model = tiny_vision_model(kind)
    with LLM(model, backend="cpu", enable_prefix_caching=False, mm_processor_cache_gb=0) as llm:
        expected = [answers(llm, prompt, greedy())[1] for prompt in prompts]
    assert len(set(map(str, expected))) == 4
    with LLM(model, backend="cpu") as llm:
        for is_repeated in (False, True):
            for prompt, answer in zip(prompts, expected, strict=True):
                (result,), found = answers(llm, prompt, greedy())
                assert (found, result.num_cached_tokens > 0) == (answer, is_repeated)


@pytest.mark.parametrize("fault", ["MemoryError", "not finite"])
def test_a_failed_encoding_ends_its_request_alone(tiny_vision_model, monkeypatch, fault):
    bad, good = (image_prompt("qwen2_vl", [image], LONG_TEXT, LONG_TEXT) for image in two_images())
    original = QwenTower.encode

    def encode(self, image, piece, slice_work):
        encoding = yield from original(self, image, piece, slice_work)
        if image.grid != (1, 10, 12):
            return encoding
        if fault == "MemoryError":
            raise MemoryError
        return encoding * torch.nan

    with LLM(tiny_vision_model("qwen2_vl"), backend="cpu") as llm:
        expected = answers(llm, [bad, good, LONG_TEXT], greedy())[1]
    with LLM(tiny_vision_model("qwen2_vl"), backend="cpu") as llm:
        with monkeypatch.context() as patch:
            patch.setattr(QwenTower, "encode", encode)
            # The others take their opening from the blocks of the first, within the same step.
            results = llm.generate([bad, bad, good, LONG_TEXT], greedy(), use_tqdm=False)
        assert [result.outputs[0].finish_reason for result in results] == ["error", "error", "length", "length"]
        errors = [result.outputs[0].stop_reason for result in results[:2]]
        assert all("Image 1" in error and fault in error for error in errors)
        assert all(result.num_cached_tokens > 0 for result in results[2:])
        assert [list(result.outputs[0].token_ids) for result in results[2:]] == [ids for ids, _ in expected[1:]]
        assert answers(llm, [bad, good, LONG_TEXT], greedy())[1] == expected, "nothing wrong stays cached"


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [
        ({}, 32**2),
        ({"mm_processor_kwargs": {"max_pixels": 100 * 28 * 28}}, 100),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 101 * 28 * 28}}}, 121),
        ({"limit_mm_per_prompt": {"image": {"count": 1, "width": 56, "height": 224}}}, 16),
        (
            {
                "limit_mm_per_prompt": {"image": {"width": 4000, "height": 4000}},
                "mm_processor_kwargs": {"max_pixels": 7056},
            },
            9,
        ),
    ],
)
def test_the_profile_run_keeps_to_the_users_limits(tiny_vision_model, monkeypatch, arguments, tokens):
    lengths = set()
    monkeypatch.setattr(QwenTower, "encode", lambda tower, image, *_: lengths.add(image.length) or iter([0]))
    load_worker(tiny_vision_model("qwen2_vl"), max_model_len=1024, **arguments)._runnable.profile_run(1024)
    assert lengths == {tokens}


def test_a_size_that_is_no_count_of_pixels_is_refused():
    with pytest.raises(ConfigurationError, match="a width of 1 pixel or more, not '512'"):
        EngineArgs("m", limit_mm_per_prompt={"image": {"width": "512", "height": 512}})
