import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from octavo import LLM
from octavo.errors import CheckpointError, ConfigurationError
from octavo.models.config_reader import ConfigReader
from octavo.models.registry import FAMILIES
from tests.support.checkpoint_files import edit_tensors
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.quantized_models import SCHEMES, save_quantized
from tests.support.same_answer import assert_same_answer
from tests.support.tiny_models import (
    FAMILY_SETTINGS,
    GEMMA4_EXPERTS,
    SIZES,
    edit_json,
    randomize,
    save_tiny_model,
    tiny_tokenizer,
)

WINDOW = {"sliding_window": 33}
GEMMA2 = {"head_dim": 256, "query_pre_attn_scalar": 100, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA3 = {"head_dim": 20, "query_pre_attn_scalar": 9, "num_hidden_layers": 3, "sliding_window_pattern": 2, **WINDOW}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
    "partial_rotary_factor": 0.5,
}
QWEN3_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 41, "head_dim": 16}
CASES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, **QWEN3_EXPERTS}),
    "qwen3_moe with dense layers": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "use_sliding_window": True, **WINDOW, **QWEN3_EXPERTS},
    ),
    "mistral": ("mistral", WINDOW),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gemma2": ("gemma2", {**GEMMA2, **WINDOW}),
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA3_ROPES, **GEMMA3}),
    "phi3": ("phi3", {"original_max_position_embeddings": 2048, **WINDOW}),
    "phi3 with longrope": ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE}),
    "gpt2": ("gpt2", {"n_inner": 107, "scale_attn_by_inverse_layer_idx": True}),
    **{model_type: (model_type, settings) for model_type, settings in FAMILY_SETTINGS.items()},
    "gemma4 with experts": ("gemma4_text", {**FAMILY_SETTINGS["gemma4_text"], **GEMMA4_EXPERTS}),
}


def save(folder, case, **changes):
    model_type, settings = CASES[case]
    return save_tiny_model(folder, model_type, **{**settings, **changes})


@pytest.mark.parametrize("case", CASES)
def test_float32(tmp_path, case):
    model, token_ids = save(tmp_path, case), random_token_ids(300)
    expected = transformers_logprobs(model, token_ids)
    assert expected.std(1).min() > 0.5, "near-uniform logits would match anything"
    for backend in ("cpu", "reference"):
        torch.testing.assert_close(octavo_logprobs(model, token_ids, backend=backend), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("gemma2", "attn_logit_softcapping"),
        ("gemma2", "final_logit_softcapping"),
        *((case, "sliding_window") for case in ("gemma2", "gemma3", "mistral", "phi3", "qwen2 with a window")),
    ],
)
@pytest.mark.slow
def test_the_comparison_notices_a_missing_cap_or_window(tmp_path, case, key):
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_transformers(save(tmp_path, case), hf_overrides={key: None})


@pytest.mark.parametrize("case", ["gemma2", "gemma3", "qwen3_moe", "gpt2"])
def test_the_same_answer(tmp_path, case):
    assert_same_answer(save(tmp_path, case))


def test_longrope_takes_its_short_factors_for_a_short_limit(tmp_path):
    assert_matches_transformers(save(tmp_path, "phi3 with longrope"), length=60, max_model_len=64)


@pytest.mark.parametrize("kinds", [None, ["full_attention", "sliding_attention"]])
def test_a_window_that_transformers_has_only_in_its_cache_is_refused(tmp_path, kinds):
    model = save_tiny_model(tmp_path, layer_types=kinds, **WINDOW)
    with pytest.raises(ConfigurationError, match=r"sliding_window.*--max-model-len 33"):
        LLM(model)
    assert_matches_transformers(model, length=33, max_model_len=33)


def test_gpt2_has_no_positions_past_its_table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(ConfigurationError, match="2,048 positions"):
        LLM(save(tmp_path, "gpt2"), max_model_len=2049)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma2", "query_pre_attn_scalar", 0),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("mixtral", "num_experts_per_tok", 5),
        ("phi3", "rope_scaling", {"rope_type": "longrope"}),
        ("llama", "rope_scaling", {"rope_type": "linear", "factor": 0}),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 2, "rope_theta": 1}),
        ("qwen3_5_text", "layer_types", ["mamba"] * 3),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5_text", "linear_num_value_heads", 4),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "vocab_size_per_layer_input", 100),
        ("glm4_moe", "n_group", 3),
        ("glm4_moe", "topk_group", 1),
        ("granitemoehybrid", "layer_types", ["attention", "mamba"]),
        ("smollm3", "no_rope_layers", [1]),
    ],
)
def test_a_bad_value_is_named(case, key, value):
    model_type, settings = CASES[case]
    with pytest.raises(CheckpointError, match="In the model's config") as refusal:
        FAMILIES[model_type](ConfigReader({**SIZES, **settings, key: value}))
    assert key in str(refusal.value) or isinstance(value, dict)


def test_a_rope_override_reaches_gemma3s_full_layers(tmp_path):
    ropes = {**GEMMA3_ROPES, "full_attention": {**GEMMA3_ROPES["full_attention"], "rope_theta": 50.0}}
    expected = save(tmp_path / "expected", "gemma3", rope_parameters=ropes)
    assert_matches_transformers(save(tmp_path / "model", "gemma3"), expected_model=expected, rope_theta=50.0)


def test_gemma3_in_the_layout_of_transformers_4(tmp_path):
    expected, model = save(tmp_path / "new", "gemma3"), save(tmp_path / "old", "gemma3")
    old = {"rope_theta": 5e5, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(f"{model}/config.json", remove=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    assert_matches_transformers(model, expected_model=expected)


def test_the_text_part_of_a_gemma3_with_a_vision_tower(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config={**SIZES, **GEMMA3}, vision_config={**tower, "image_size": 32}, mm_tokens_per_image=4
    )
    model = randomize(Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, expected_model=model)


@pytest.mark.parametrize(("case", "scheme"), [("phi3", "gptq-int4-desc-act"), ("phi3", "nf4"), ("qwen3", "awq")])
def test_fused_and_normed_layers_when_quantised(tmp_path, case, scheme):
    source = save(tmp_path / "source", case, hidden_size=128, intermediate_size=192, num_attention_heads=4)
    expected = save_quantized(source, tmp_path / "model", scheme, group_size=64)
    assert_matches_transformers(tmp_path / "model", expected_model=expected, backend="reference")


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        ("qwen3_5_moe_text", "awq"),
        ("qwen3_5_text", "gptq-int4-desc-act"),
        ("qwen3_next", "fp8-block"),
        ("gemma4_text", "w4a16"),
        ("lfm2_moe", "gptq-int8"),
        ("glm4_moe", "fp8-dynamic"),
        ("ministral3", "fp8-tensor"),
    ],
)
@pytest.mark.slow
def test_a_quantised_checkpoint_with_some_modules_left_as_floats(tmp_path, case, scheme):
    floats, model, kept = tmp_path / "floats", tmp_path / "model", r"[._]gate$|in_proj_(a|b|ba)$"
    # AWQ packs eight outputs into a word.
    save(
        floats,
        case,
        **({"moe_intermediate_size": 40, "shared_expert_intermediate_size": 24} if scheme == "awq" else {}),
    )
    save_quantized(floats, model, scheme, group_size=32, keep=kept, dequantized=False)
    rounded = {
        name: SCHEMES[scheme].quantize(name.removesuffix(".weight"), tensor, 32)[1]().contiguous()
        for name, tensor in load_file(f"{floats}/model.safetensors").items()
        if tensor.ndim == 2 and not re.search(f"{kept}|embed|lm_head", name.removesuffix(".weight"))
    }
    edit_tensors(floats, rounded)
    assert_matches_transformers(model, expected_model=floats, length=40, backend="reference")


@pytest.mark.parametrize("case", ["qwen3_next", "gemma4_text", "gemma4 with experts", "gpt_oss", "lfm3"])
@pytest.mark.slow
def test_quantising_while_loading(tmp_path, case):
    model, token_ids = save(tmp_path, case), random_token_ids(60)
    floats = octavo_logprobs(model, token_ids)
    error = mean_kl(floats, octavo_logprobs(model, token_ids, quantization="int8"))
    assert 1e-6 < error < 0.015


def test_quantised_experts(tmp_path):
    model, token_ids = save(tmp_path, "qwen3_moe"), random_token_ids(100)
    expected = octavo_logprobs(model, token_ids, quantization="int4", backend="reference")
    assert mean_kl(expected, octavo_logprobs(model, token_ids, quantization="int4", backend="cpu")) < 0.01


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits(tmp_path, dtype, backend):
    model = save_tiny_model(tmp_path, "qwen2", dtype=dtype)
    # The float16 cache is the only rounding, and float32 takes that away too.
    assert_matches_transformers(model, backend=backend, tolerance=0.02)
    assert_matches_transformers(model, backend=backend, dtype="float32")
