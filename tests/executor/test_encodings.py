"""A tower's work in slices."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from octavo import LLM, EngineArgs, LLMEngine
from octavo.executor import images
from octavo.executor.encodings import EncodingCache
from octavo.models.vision.qwen import QwenTower
from octavo.scheduler import encoding
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.same_answer import answers
from tests.support.vision_models import KINDS


def fake_image(digest, patch_count=1):
    return SimpleNamespace(digest=digest, patches=range(patch_count), grid=(1,))


def fake_cache(calls, byte_limit=0):
    """An image takes a slice of 10 for each patch."""

    def encode(image, piece, slice_work):
        for _ in image.patches:
            calls.append(image.digest)
            yield 10
        return torch.zeros(len(image.digest))

    return EncodingCache(SimpleNamespace(encode=encode), byte_limit, 10, is_alone=True)


def test_the_least_recently_used_encoding_goes():
    cache = fake_cache(calls := [], byte_limit=8)
    for digest in ("a", "b", "a", "c", "a", "b", "large", "large", "a", "b"):
        cache.finish(cache.find(fake_image(digest), 0))
    assert calls == ["a", "b", "c", "b", "large", "large"]


def test_only_a_far_smaller_image_is_encoded_beside_another():
    cache = fake_cache(calls := [])
    wanted = [cache.find(fake_image(digest, count), 0) for digest, count in {"a": 8, "b": 5, "c": 3}.items()]
    assert [cache.advance(wanted, work) for work in (0, 35, 1000)] == [10, 30, 120]
    assert "".join(calls) == "acacacaaaaabbbbb"


@pytest.mark.parametrize("kind", [*KINDS, "qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_the_size_of_a_slice_changes_no_bit(tiny_vision_model, monkeypatch, kind):
    found = []
    monkeypatch.setattr("octavo.models.vision.encoder._FEWEST_ROWS", 20)
    for work in (2**40, 1):
        monkeypatch.setattr(images, "_SLICE_WORK", work)
        with LLM(tiny_vision_model(kind), backend="cpu", num_threads=1) as llm:
            found.append(answers(llm, image_prompt(kind, [noise(200, 170)]), greedy(max_tokens=2))[1])
    assert found[0] == found[1]


def test_a_stream_goes_on_between_slices_and_an_abort_frees_them(tiny_vision_model, monkeypatch):
    works, alive, original = [], [], QwenTower.encode

    def counted(slices):
        for work in slices:
            works[-1] += work
            yield work

    def encode(self, *arguments):
        alive.append(weakref.ref(slices := counted(original(self, *arguments))))
        return slices

    monkeypatch.setattr(QwenTower, "encode", encode)
    monkeypatch.setattr(images, "_SLICE_WORK", 1)
    monkeypatch.setattr(encoding.EncodingPacer, "_seconds", lambda pacer: 0)
    engine = LLMEngine.from_engine_args(EngineArgs(tiny_vision_model("qwen2_vl"), backend="cpu", num_threads=1))
    engine.add_request("stream", "Hello", greedy(max_tokens=25))
    engine.add_request("image", image_prompt("qwen2_vl", [noise(448, 448)]), greedy())
    for _ in range(25):
        works.append(0)
        while not [output for output in engine.step() if output.request_id == "stream"]:
            pass
    # A layer of 1024 patches takes 545 million.
    assert 0 < min(works[1:]) <= max(works) < 60e6
    assert alive[0]() is not None
    engine.abort_request("image")
    engine.add_request("later", "Hello", greedy(max_tokens=1))
    while engine.has_unfinished_requests():
        engine.step()
    assert [slices() for slices in alive] == [None]
