"""Those who use a model with an optional tower for text alone."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from octavo import LLM, EngineArgs
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.executor.loading.plan import plan_model
from octavo.lora.request import LoRARequest
from octavo.models.decoder import DecoderSpec
from tests.support.checkpoint_files import edit_tensors
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.peft_adapters import load_base, save_adapter
from tests.support.same_answer import answers
from tests.support.tiny_models import edit_json

PICTURE = image_prompt("gemma3", [noise(20, 20)])


@pytest.fixture
def gemma(tiny_vision_model, tmp_path):
    return shutil.copytree(tiny_vision_model("gemma3"), tmp_path / "model")


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_text_gets_the_same_answer_with_the_tower_unloaded(tiny_vision_model, kind):
    model, found = tiny_vision_model(kind), []
    for settings in ({}, {"language_model_only": True}):
        with LLM(model, backend="cpu", num_threads=1, **settings) as llm:
            found.append(answers(llm, "Hello, what is this?", greedy())[1])
    assert found[0] == found[1]
    whole, text = (plan_model(EngineArgs(model, limit_mm_per_prompt={"image": count})) for count in (1, 0))
    assert isinstance(text.spec, DecoderSpec)
    assert text.measure_weights() < whole.measure_weights() - 100_000


def change_tower(folder, **values):
    path = folder / "config.json"
    edit_json(path, vision_config=json.loads(path.read_text())["vision_config"] | values)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True), "pan-and-scan"),
        (lambda folder: change_tower(folder, hidden_act="mish"), "hidden_act must be"),
        (lambda folder: edit_json(folder / "config.json", image_token_index=3), "tokenizer does not read"),
    ],
)
def test_it_starts_whatever_keeps_it_from_images(gemma, damage, words):
    damage(gemma)
    with LLM(str(gemma), num_threads=1) as llm:
        assert llm.generate("Hello", greedy(), use_tqdm=False)[0].outputs[0].finish_reason == "length"
        with pytest.raises(InvalidRequestError, match=words):
            llm.generate(PICTURE)


def test_it_starts_without_the_tower_s_weights(gemma):
    edit_tensors(gemma, {name: None for name in load_file(gemma / "model.safetensors") if "layers.1.mlp.fc" in name})
    with LLM(str(gemma), num_threads=1) as llm:
        text, picture = llm.generate(["Is <start_of_image> a token?", PICTURE], greedy(), use_tqdm=False)
    assert text.outputs[0].finish_reason == "length"
    assert "tower was not loaded" in picture.outputs[0].stop_reason
    assert "layers.1.mlp.fc1" in picture.outputs[0].stop_reason


def test_an_adapter_that_trains_the_tower_takes_only_text(tiny_vision_model, tmp_path):
    base = tiny_vision_model("gemma3")
    whole, text = (
        LoRARequest(name, number, save_adapter(tmp_path / name, load_base(base, AutoModelForImageTextToText), **own))
        for number, (name, own) in enumerate(
            {"whole": {"target_modules": ["q_proj"]}, "text": {"target_modules": ["o_proj"]}}.items(), 1
        )
    )
    with LLM(base, enable_lora=True, num_threads=1) as llm:
        for prompt, adapter in (("Hello", whole), (PICTURE, text)):
            (adapted,), (plain,) = (llm.generate(prompt, greedy(), lora_request=own) for own in (adapter, None))
            assert adapted.outputs[0].cumulative_logprob != plain.outputs[0].cumulative_logprob
        with pytest.raises(InvalidRequestError, match="trains the vision tower"):
            llm.generate(PICTURE, lora_request=whole)


def test_deep_features_must_lie_in_the_first_stage(tiny_vision_model):
    with pytest.raises(ConfigurationError, match="deepstack_visual_indexes"):
        plan_model(EngineArgs(tiny_vision_model("qwen3_vl"), pipeline_parallel_size=4))


@pytest.mark.slow
def test_a_tower_does_not_bring_transformers_in(tiny_vision_model):
    models = [tiny_vision_model(kind) for kind in ("qwen3_5", "gemma4")]
    script = f"import sys, octavo; [octavo.LLM(m) for m in {models}]; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
