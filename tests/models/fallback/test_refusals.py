import pytest
from transformers import AutoConfig, dynamic_module_utils

from octavo import LLM, SamplingParams
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from tests.support.logits import assert_matches_transformers
from tests.support.tiny_models import SIZES, edit_json, save_tiny_model

CUSTOM_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp.register_forward_hook(lambda module, inputs, x: {change})
"""


def save_config(folder, model_type, **settings):
    """Whatever opens its weights fails."""
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    (folder / "model.safetensors").write_text("damaged")
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mamba", {}, "state-space"),
        ("bamba", {}, "state-space"),
        ("t5", {}, "encoder-decoder"),
        ("bart", {}, "encoder-decoder"),
        ("electra", SIZES, "as in an encoder"),
        ("roberta", {**SIZES, "is_decoder": True, "pad_token_id": 1}, "does not count positions from 0"),
        ("bloom", {}, "attention by itself"),
        ("falcon", {**SIZES, "alibi": True}, "ALiBi"),
        ("granite_swa", SIZES, "attention sinks"),
        ("llama4_text", {**SIZES, "attention_chunk_size": 64, "attn_temperature_tuning": False}, "chunked"),
        ("gemma3n_text", {}, "share the keys and values"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_opened(tmp_path, model_type, settings, reason):
    with pytest.raises(CheckpointError, match=reason):
        LLM(save_config(tmp_path, model_type, **settings))


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_an_unknown_rope_type_is_refused(tmp_path, model_type):
    rope = {"rope_type": "spiral", "rope_theta": 100.0}
    with pytest.raises(CheckpointError, match=r"rope_type must be one of .*'spiral'"):
        LLM(save_config(tmp_path, model_type, **SIZES), hf_overrides={"rope_parameters": rope})


def test_longrope_runs_only_as_far_as_its_frequencies_stay_the_same(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 128}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 16.0, **factors}
    model = save_config(tmp_path, "olmo2", **SIZES, rope_parameters=rope)
    assert plan_model(EngineArgs(model)).spec.context_length == 128


def test_vllm_means_native_only(tmp_path):
    with pytest.raises(CheckpointError, match="--model-impl auto"):
        LLM(save_config(tmp_path, "olmo2", **SIZES), model_impl="vllm")


@pytest.fixture
def save_custom_model(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def save(change, model_type="own", name="OwnForCausalLM"):
        folder = tmp_path / "own"
        save_tiny_model(folder)
        code = CUSTOM_CODE.format(marker=str(tmp_path / "ran"), change=change)
        (folder / "own.py").write_text(code.replace("OwnForCausalLM", name).replace('"own"', repr(model_type)))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": f"own.{name}"}
        edit_json(folder / "config.json", model_type=model_type, architectures=[name], auto_map=classes)
        return folder

    return save


def test_remote_code_runs_only_when_it_is_trusted(save_custom_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = save_custom_model("x * 2")
    with pytest.raises(CheckpointError, match="--trust-remote-code"):
        LLM(model)
    assert not (tmp_path / "ran").exists()
    expected = AutoModelForCausalLM.from_pretrained(model, trust_remote_code=True)
    assert_matches_transformers(model, length=30, expected_model=expected, trust_remote_code=True)
    assert LLM(model, trust_remote_code=True).generate("Hello", use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize("name", ["OwnForCausalLM", "LlamaForCausalLM"])
def test_own_code_comes_before_a_family_only_when_it_is_trusted(save_custom_model, tmp_path, name):
    from transformers import AutoModelForCausalLM, LlamaForCausalLM

    model = save_custom_model("x * 2", "llama", name)
    assert_matches_transformers(model, length=30, expected_model=LlamaForCausalLM.from_pretrained(model))
    assert not (tmp_path / "ran").exists()
    expected = AutoModelForCausalLM.from_pretrained(model, trust_remote_code=True)
    assert_matches_transformers(model, length=30, expected_model=expected, trust_remote_code=True)
    with pytest.raises(CheckpointError, match=rf"auto_map .*own\.{name}.*--model-impl auto"):
        LLM(model, trust_remote_code=True, model_impl="vllm")


def test_a_draft_model_runs_its_own_code(save_custom_model, tiny_llama, tmp_path):
    speculation = {"model": str(save_custom_model("x * 2", "llama")), "num_speculative_tokens": 2}
    texts = []
    for arguments in ({}, {"speculative_config": speculation}):
        with LLM(tiny_llama, trust_remote_code=True, **arguments) as llm:
            texts.append(llm.generate("Hello", SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].text)
    assert texts[0] == texts[1]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "kind", "file"),
    [
        ("bert", "AutoModel", "config.json"),
        ("bert", "AutoModelForSequenceClassification", "config.json"),
        ("qwen2_vl", "AutoModelForImageTextToText", "config.json"),
        ("idefics3", "AutoImageProcessor", "preprocessor_config.json"),
    ],
)
def test_trusted_code_that_cannot_run_is_named(tmp_path, model_type, kind, file):
    model = save_config(tmp_path, model_type)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    edit_json(tmp_path / file, auto_map={kind: "own.Own"})
    assert not plan_model(EngineArgs(model)).is_eager
    with pytest.raises(CheckpointError, match=r"auto_map \(own\.Own\).*Without --trust-remote-code"):
        plan_model(EngineArgs(model, trust_remote_code=True))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "olmo2"])
def test_a_generator_that_is_not_causal_is_refused(tmp_path, model_type):
    with pytest.raises(CheckpointError, match="is_causal"):
        LLM(save_config(tmp_path, model_type, **SIZES, is_causal=False), model_impl="transformers")


def test_mistrals_layer_types_count_in_its_module_too(tmp_path):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=7, layer_types=["full_attention", "sliding_attention"])
    assert_matches_transformers(model, length=30, model_impl="transformers")


@pytest.mark.parametrize(
    ("change", "reason"),
    [("x + 0.1 * x.roll(1, 1)", "mixes tokens outside attention"), ("x * x.shape[1]", "length of the sequence")],
)
def test_the_probe_sees_what_no_config_tells(save_custom_model, change, reason):
    with pytest.raises(CheckpointError, match=reason):
        LLM(save_custom_model(change), trust_remote_code=True)
