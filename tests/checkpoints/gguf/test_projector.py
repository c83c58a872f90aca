"""A GGUF model with its mmproj file."""

import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch

from octavo import LLM, EngineArgs
from octavo.checkpoints.discovery import find_model
from octavo.checkpoints.gguf.naming import names_no_model, projector_files, projector_name
from octavo.checkpoints.weight_digest import digest_weights
from octavo.errors import CheckpointError, InvalidRequestError
from octavo.executor.loading.plan import plan_model
from tests.support.hub import running_hub
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.mmproj_files import error_against, save_mmproj, save_text_gguf
from tests.support.vision_models import OPTIONAL_KINDS


@pytest.fixture(scope="module")
def place(tiny_vision_model, tmp_path_factory):
    """kind, folder -> the path of a copy of the text model there"""

    @cache
    def text_file(kind):
        path = tmp_path_factory.mktemp(kind) / "tiny-F32.gguf"
        return save_text_gguf(tiny_vision_model(kind), path, **{"general.name": "Tiny 1"})

    return lambda kind, folder: shutil.copy(text_file(kind), folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONAL_KINDS)
def test_matches_transformers(tiny_vision_model, place, tmp_path, kind):
    def add_audio(tensors):
        tensors |= {"a.blk.0.ln1.weight": torch.ones(4), "mm.a.input_projection.weight": torch.ones(4, 4)}

    save_mmproj(tiny_vision_model(kind), tmp_path / "mmproj-F32.gguf", add_audio)
    assert error_against(tiny_vision_model(kind), place(kind, tmp_path), kind) < 2e-4


def test_gemma3_from_the_first_converters(tiny_vision_model, place, tmp_path):
    def exchange(tensors):
        swapped = {name.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down"): name for name in tensors}
        tensors |= {new: tensors[old] for new, old in swapped.items()}

    save_mmproj(tiny_vision_model("gemma3"), tmp_path / "mmproj-model-f16.gguf", exchange)
    assert error_against(tiny_vision_model("gemma3"), place("gemma3", tmp_path), "gemma3") < 2e-4


def test_without_one_an_image_is_told_how_to_add_it(place, tmp_path):
    with LLM(place("gemma3", tmp_path), num_threads=1) as llm:
        assert llm.generate("Hello", greedy(), use_tqdm=False)[0].outputs[0].finish_reason == "length"
        with pytest.raises(InvalidRequestError, match=r"put the mmproj file .* in its folder"):
            llm.generate(image_prompt("gemma3", [noise(20, 20)]))


@pytest.mark.parametrize(
    ("other", "keys", "words"),
    [
        ("gemma3", {}, "its projector is gemma3"),
        ("qwen3_5", {}, "no deepstack layers"),
        ("qwen3_vl", {"clip.vision.projection_dim": 96}, "96 wide"),
        ("qwen3_vl", {"general.name": "Tiny 2"}, "rename it to mmproj-tiny-F32.gguf"),
        ("qwen3_vl", {"clip.vision.patch_size": None}, "lacks the key clip.vision.patch_size"),
    ],
)
def test_another_model_s_is_left_out(tiny_vision_model, place, tmp_path, caplog, other, keys, words):
    save_mmproj(tiny_vision_model(other), tmp_path / "mmproj-F16.gguf", **keys)
    assert "mmproj" in plan_model(EngineArgs(place("qwen3_vl", tmp_path))).tower_obstacle
    assert words in caplog.text


def test_one_that_names_the_model_is_taken_and_counted(tiny_vision_model, place, tmp_path):
    arguments = EngineArgs(place("qwen3_vl", tmp_path))
    alone = plan_model(arguments)
    save_mmproj(tiny_vision_model("qwen3_vl"), tmp_path / "mmproj-tiny-F32.gguf", **{"general.name": "Tiny 2"})
    whole = plan_model(arguments)
    assert whole.spec.deep_feature_count == 2
    assert whole.measure_weights() > alone.measure_weights() + 400_000
    assert digest_weights(whole.model) != digest_weights(alone.model)
    assert "vision_config" not in find_model(EngineArgs(arguments.model, language_model_only=True)).source.config


def test_it_is_downloaded_only_for_images_and_not_missed_offline(tiny_vision_model, place, tmp_path, monkeypatch):
    def reads_images(**settings):
        with LLM("a/b:F32", num_threads=1, **hub.arguments, **settings) as llm, suppress(InvalidRequestError):
            return (
                llm.generate(image_prompt("gemma3", [noise(20, 20)]), greedy())[0].outputs[0].finish_reason == "length"
            )

    with running_hub(tmp_path, monkeypatch) as hub:
        place("gemma3", hub.folder)
        save_mmproj(tiny_vision_model("gemma3"), hub.folder / "mmproj-F16.gguf")
        assert (reads_images(language_model_only=True), hub.downloads) == (None, ["tiny-F32.gguf"])
        hub.fail(503)
        assert not reads_images()
        hub.failing = None
        assert (reads_images(), hub.downloads[1:]) == (True, ["mmproj-F16.gguf"])
        hub.fail(503)
        assert reads_images()


def test_a_cached_model_starts_or_is_told_how_to_without_it(tiny_vision_model, place, tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as hub:
        monkeypatch.setattr("octavo.checkpoints.hub._CACHED_TIMEOUT_SECONDS", 60)
        arguments = EngineArgs("a/b:F32", **hub.arguments)
        place("gemma3", hub.folder)
        find_model(arguments).open_checkpoint()
        save_mmproj(tiny_vision_model("gemma3"), hub.folder / "mmproj-F16.gguf")
        hub.fail(503, on="mmproj")
        with pytest.raises(CheckpointError, match=r"503.* without mmproj-F16.gguf, pass --language-model-only"):
            find_model(arguments)
        hub.failing = None
        monkeypatch.setattr(os, "access", lambda path, mode, **options: not mode & os.W_OK)
        assert "mmproj" in plan_model(arguments).tower_obstacle


@pytest.mark.parametrize("name", ["model-mmproj.gguf", "mmproj-vision-f16.gguf"])
def test_any_name_without_a_model_s_is_checked(tiny_vision_model, place, tmp_path, caplog, name):
    save_mmproj(tiny_vision_model("qwen3_vl"), tmp_path / name, **{"general.name": "Tiny 2"})
    assert plan_model(EngineArgs(place("qwen3_vl", tmp_path))).tower_obstacle
    assert "It was made from 'Tiny 2'" in caplog.text


@pytest.mark.parametrize("model", ["m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf", "sha256-0a1b2c3d"])
def test_the_name_that_is_advised_is_found(model):
    name = projector_name(model)
    assert projector_files([name, model], model) == [name]
    assert not names_no_model(name)


def test_an_impossible_tower_is_told_with_its_file(tiny_vision_model, place, tmp_path):
    save_mmproj(tiny_vision_model("gemma3"), tmp_path / "mmproj.gguf", **{"clip.vision.attention.head_count": 7})
    assert "mmproj.gguf: " in plan_model(EngineArgs(place("gemma3", tmp_path))).tower_obstacle


def test_one_with_an_unknown_tensor_is_left_out(tiny_vision_model, place, tmp_path, caplog):
    extra = {"v.pre_ln.weight": torch.ones(4)}
    save_mmproj(tiny_vision_model("gemma3"), tmp_path / "mmproj.gguf", lambda own: own.update(extra))
    assert plan_model(EngineArgs(place("gemma3", tmp_path))).tower_obstacle
    assert "mmproj.gguf, the tensor v.pre_ln.weight is not part" in caplog.text


def test_one_that_is_cut_off_fails_only_images(tiny_vision_model, place, tmp_path):
    path = save_mmproj(tiny_vision_model("gemma3"), tmp_path / "mmproj.gguf")
    os.truncate(path, Path(path).stat().st_size // 2)
    with LLM(place("gemma3", tmp_path), num_threads=1) as llm:
        text, picture = llm.generate(["Hello", image_prompt("gemma3", [noise(20, 20)])], greedy(), use_tqdm=False)
    assert text.outputs[0].finish_reason == "length"
    assert path in picture.outputs[0].stop_reason


def test_a_tensor_that_nothing_reads_is_refused(tiny_vision_model, place, tmp_path):
    extra = {"v.position_embd.bias": torch.ones(4)}
    save_mmproj(tiny_vision_model("gemma3"), tmp_path / "mmproj.gguf", lambda own: own.update(extra))
    with pytest.raises(CheckpointError, match=r"mmproj.gguf, the tensor v.position_embd.bias is not part"):
        LLM(place("gemma3", tmp_path))
