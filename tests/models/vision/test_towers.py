import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from octavo import LLM
from octavo.errors import CheckpointError
from octavo.models.registry import describe_model
from octavo.models.vision.model import VisionModelSpec
from octavo.models.vision.qwen import QwenTower
from tests.support.checkpoint_files import edit_tensors
from tests.support.image_prompts import (
    all_token_ids,
    greedy,
    image_prompt,
    largest_error,
    noise,
    reference_logprobs,
    two_images,
)
from tests.support.tiny_models import edit_json
from tests.support.vision_models import KINDS, OPTIONAL_KINDS, save_tiny_vision_model

TOLERANCE = 2e-4


def error_against(original, folder, kind, **arguments):
    """Through a prefill whose chunks end inside the images, and then decoding."""
    images = two_images()
    with LLM(str(folder), max_num_batched_tokens=23, **arguments) as llm:
        (result,) = llm.generate(image_prompt(kind, images), greedy(prompt_logprobs=10), use_tqdm=False)
    return largest_error(result, reference_logprobs(original, all_token_ids(result), images))


def changed_copy(original, folder, change):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    config = json.loads(Path(original, "config.json").read_text())
    change(config)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", [*KINDS, "smolvlm", *OPTIONAL_KINDS])
@pytest.mark.slow
def test_matches_transformers(tiny_vision_model, kind, backend):
    model = tiny_vision_model(kind)
    assert error_against(model, model, kind, backend=backend) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_text_beside_images_in_one_batch(tiny_vision_model, kind):
    model, images = tiny_vision_model(kind), [[], [noise(28, 28)], two_images()]
    with LLM(model) as llm:
        results = llm.generate(
            [image_prompt(kind, own) if own else "Hello" for own in images], greedy(), use_tqdm=False
        )
    for result, own in zip(results, images, strict=True):
        assert largest_error(result, reference_logprobs(model, all_token_ids(result), own)) < TOLERANCE


def test_tiles_that_patches_do_not_fill(tmp_path):
    """As in SmolVLM 2B, whose 384 pixels hold 27 patches of 14. A step of 1/27 also rounds."""
    vision = {"hidden_size": 40, "intermediate_size": 107, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 137, "patch_size": 5}
    model = save_tiny_vision_model(tmp_path, "idefics3", vision_config=vision, scale_factor=9)
    edit_json(tmp_path / "preprocessor_config.json", max_image_size={"longest_edge": 137})
    assert error_against(model, model, "idefics3") < TOLERANCE


def test_the_comparison_notices_missing_mrope(tiny_vision_model, monkeypatch):
    monkeypatch.setattr(QwenTower, "coordinates", lambda _, image: np.arange(image.length)[:, None].repeat(3, 1))
    model = tiny_vision_model("qwen2_vl")
    assert error_against(model, model, "qwen2_vl") > 100 * TOLERANCE


def test_the_comparison_notices_missing_windows(tiny_vision_model, tmp_path):
    model = tiny_vision_model("qwen2_5_vl")
    changed_copy(model, tmp_path, lambda config: config["vision_config"].update(fullatt_block_indexes=[0, 1, 2]))
    assert error_against(model, tmp_path, "qwen2_5_vl") > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("kind", "part"),
    [("gemma3", "whole_image_tokens"), ("gemma4_moe", "whole_image_tokens"), ("gemma4", "pad_token_id")],
)
def test_the_comparison_notices_what_gemma_does_at_an_image(tiny_vision_model, monkeypatch, kind, part):
    build = VisionModelSpec.build
    monkeypatch.setattr(VisionModelSpec, "build", lambda spec, builder: build(replace(spec, **{part: 0}), builder))
    model = tiny_vision_model(kind)
    assert error_against(model, model, kind) > 100 * TOLERANCE


def as_flat(config):
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["layer_types"], config["vision_config"]["rope_parameters"]
    config.update(text | config, rope_theta=rope["rope_theta"], sliding_window=4, max_window_layers=0)
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}


def as_flat_and_nested(config):
    as_flat(config)
    config["rope_scaling"] |= {"type": "default", "rope_type": "default"}
    config["text_config"] = {key: value for key, value in config.items() if key != "vision_config"}


@pytest.mark.parametrize("change", [as_flat, as_flat_and_nested])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_configs_of_transformers_4(tiny_vision_model, tmp_path, kind, change):
    model = tiny_vision_model(kind)
    assert error_against(model, changed_copy(model, tmp_path, change), kind) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS[:2])
def test_new_weight_names(tiny_vision_model, tmp_path, kind):
    model = tiny_vision_model(kind)
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    old = load_file(Path(model, "model.safetensors"))
    assert {"visual.merger.ln_q.weight", "model.norm.weight"} < set(old)
    new = {
        re.sub(r"^model\.", "model.language_model.", name).replace("visual.", "model.visual."): old[name]
        for name in old
    }
    edit_tensors(tmp_path, dict.fromkeys(old) | new)
    assert error_against(model, tmp_path, kind) < TOLERANCE


@pytest.mark.parametrize("at_top", [True, False])
@pytest.mark.parametrize("kind", ["qwen2_vl", "idefics3"])
def test_tied_embeddings_at_either_level(tmp_path, kind, at_top):
    def change(config):
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = at_top, not at_top

    model = save_tiny_vision_model(tmp_path / "original", kind, tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(Path(model, "model.safetensors"))
    assert error_against(model, changed_copy(model, tmp_path / "changed", change), kind) < TOLERANCE


@pytest.mark.parametrize(
    ("key", "value"), [("num_heads", 3), ("num_heads", 16), ("window_size", 20), ("fullatt_block_indexes", 7)]
)
def test_a_faulty_config_is_refused(tiny_vision_model, key, value):
    config = json.loads(Path(tiny_vision_model("qwen2_5_vl"), "config.json").read_text())
    config["vision_config"][key] = value
    with pytest.raises(CheckpointError, match=key):
        describe_model(config)


@pytest.mark.slow
def test_smolvlm_matches_transformers():
    name, settings = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    image = Image.new("RGB", (200, 160), "white")
    ImageDraw.Draw(image).ellipse((50, 30, 150, 130), fill="red")
    text = "<|im_start|>User:<image>What is in this picture?<end_of_utterance>\nAssistant:"
    with LLM(name, mm_processor_kwargs=settings, kv_cache_dtype="float32") as llm:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        (result,) = llm.generate(prompt, greedy(prompt_logprobs=10), use_tqdm=False)
    error = largest_error(result, reference_logprobs(name, all_token_ids(result), [image], **settings))
    print(f"largest error {error:.1e} with {result.outputs[0].text!r}")
    assert error < 0.002
