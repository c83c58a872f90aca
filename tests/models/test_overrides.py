import json
import shutil
from pathlib import Path

import pytest

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.executor.loading.plan import plan_model
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.logits import assert_matches_transformers
from tests.support.pooling_models import save_pooling_model
from tests.support.tiny_models import edit_json, save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 3.0}
GEMMA3 = {"head_dim": 12, "sliding_window": 7, "sliding_window_pattern": 2}


def plan(model, overrides, **arguments):
    return plan_model(EngineArgs(str(model), hf_overrides=overrides, **arguments))


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("llama", {"rope_thetta": 5e5}, r"rope_thetta has no effect.*Did you mean rope_theta\?"),
        ("olmo2", {"rope_thetta": 5e5}, r"rope_thetta has no effect.*Did you mean rope_theta\?"),
        ("llama", {"rope_scaling": {**YARN, "beta_fats": 8}}, r"rope_scaling\.beta_fats has no effect"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, r"rope_scaling\.factor has no effect"),
        ("llama", {"rope_theta": 5.0, "rope_parameters": {"rope_theta": 7.0}}, "rope_theta has no effect"),
        ("llama", {"num_experts_per_tok": 1}, "num_experts_per_tok has no effect"),
        ("olmo2", {"num_experts_per_tok": 1}, "num_experts_per_tok has no effect"),
        ("llama", {"text_config": {"rope_theta": 5.0}}, r"text_config\.rope_theta has no effect"),
        ("llama", {"is_matryoshka": True}, "is_matryoshka has no effect"),
        ("gpt2", {"rope_theta": 5e5}, "rope_theta has no effect"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8}, "no effect.*layer_types"),
    ],
)
def test_an_override_without_effect_is_refused(tmp_path, model_type, overrides, message):
    with pytest.raises(ConfigurationError, match=message):
        plan(save_tiny_model(tmp_path, model_type), overrides)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_what_holds_already_may_be_said_again(tiny_llama, model_impl):
    stored = json.loads(Path(tiny_llama, "config.json").read_text())
    defaults = {"rope_theta": 10_000, "is_causal": True, "sliding_window": None, "rope_scaling": None}
    for overrides in (stored, defaults, {"architectures": ["MistralForCausalLM"], "torch_dtype": "float32"}):
        assert plan(tiny_llama, overrides, model_impl=model_impl).spec.context_length == 2048


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize("is_old_layout", [False, True])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": {**YARN, "type": "yarn"}}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_scaling": {"factor": 8.0}}, {**LINEAR, "factor": 8.0}),
        ({"rope_theta": 30.0}, {**LINEAR, "rope_theta": 30.0}),
        ({"rope_scaling": None}, {}),
    ],
)
@pytest.mark.slow
def test_a_rope_override_takes_effect_in_either_layout(
    tiny_llama, tmp_path, overrides, rope, is_old_layout, model_impl
):
    expected, model = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("expected", "model"))
    edit_json(expected / "config.json", rope_parameters={"rope_theta": 500.0, **rope})
    if is_old_layout:
        edit_json(model / "config.json", remove=["rope_parameters"], rope_theta=500.0, rope_scaling=LINEAR)
    else:
        edit_json(model / "config.json", rope_parameters={"rope_theta": 500.0, **LINEAR})
    assert_matches_transformers(
        model, length=30, expected_model=expected, hf_overrides=overrides, model_impl=model_impl
    )


def test_gemma3s_local_base_reaches_its_section(tmp_path):
    expected = save_tiny_model(tmp_path / "expected", "gemma3_text", rope_local_base_freq=30.0, **GEMMA3)
    model = save_tiny_model(tmp_path / "model", "gemma3_text", **GEMMA3)
    assert_matches_transformers(model, length=30, expected_model=expected, hf_overrides={"rope_local_base_freq": 30.0})


@pytest.mark.parametrize("kind", ["qwen2_vl", "idefics3"])
def test_an_override_at_the_top_reaches_the_text_config(tiny_vision_model, kind):
    model, overrides = tiny_vision_model(kind), {"max_position_embeddings": 100, "rope_scaling": LINEAR}
    plain, changed = (plan(model, own).spec for own in (None, overrides))
    assert changed.context_length == 300
    assert changed.decoder.blocks[0].mixer.rope.frequencies.tolist() == pytest.approx(
        (plain.decoder.blocks[0].mixer.rope.frequencies / 3).tolist()
    )


def test_the_settings_of_a_classifier_and_an_embedder_are_taken(tmp_path):
    save_pooling_model(tmp_path)
    classifier = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}, "label2id": {"a": 0}}
    assert plan(tmp_path, classifier).tasks == ("score",)
    assert plan(tmp_path, {"is_matryoshka": True, "layer_norm_eps": 0.1}).spec.norm.epsilon == 0.1
    with pytest.raises(ConfigurationError, match="Did you mean is_matryoshka"):
        plan(tmp_path, {"is_matroshka": True})


def test_a_gguf_files_overrides_are_checked(tmp_path):
    save_gguf(path := tmp_path / "model.gguf", tiny_model())
    assert plan(path, {"rope_scaling": LINEAR}).spec.context_length == 3 * 2048
    for overrides in ({"rope_thetta": 5e5}, {"quantization_config": {"quant_method": "fp8"}}):
        with pytest.raises(ConfigurationError, match="has no effect"):
            plan(path, overrides)
