"""Each key that changes the results is honoured, or refused by name."""

import re

import numpy as np
import pytest
import torch
from transformers import MistralConfig

from octavo import LLM, SamplingParams
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from tests.support.gguf_models import save_gguf, tiny_model, tokenizer_keys, write_file
from tests.support.logits import assert_matches_transformers, random_token_ids
from tests.support.tiny_models import tiny_tokenizer

EXACT = {"backend": "reference", "kv_cache_dtype": "float32", "length": 60, "tolerance": 2e-4}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
WITHOUT_BASES = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"type": "yarn", "factor": 16.0, "original_context_length": 128}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def check(path, model, keys, edit=None, **arguments):
    expected = save_gguf(path, model, "F32", keys=keys, edit=edit)
    assert_matches_transformers(path, expected_model=expected, **EXACT, **arguments)


def gemma3(layers=6, full=(), local_base=10_000.0):
    ropes = {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6, **dict(full)},
        "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
    }
    return tiny_model("gemma3_text", num_hidden_layers=layers, rope_parameters=ropes, **GEMMA)


@pytest.mark.parametrize("model_type", ["mistral", "mixtral"])
def test_a_stated_window(path, model_type):
    check(path, tiny_model(model_type, sliding_window=24), {"llama.attention.sliding_window": 24})


def test_a_window_that_the_user_gives(path):
    overrides = {"model_type": "mistral", "sliding_window": 24}
    check(path, tiny_model("mistral", sliding_window=24), {}, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("keys", "has_window"),
    [({}, True), ({"rope.freq_base": 1e6}, False), ({"attention.sliding_window": 0}, False)],
    ids=["v0.1", "v0.2", "stated"],
)
def test_the_first_mistral_has_the_window_that_its_files_leave_out(path, keys, has_window):
    # The defaults are those of Mistral 7B v0.1.
    config = MistralConfig()
    keys = {
        "context_length": 32_768,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.freq_base": config.rope_parameters["rope_theta"],
        **keys,
    }
    names = ["token_embd.weight", *(f"blk.{layer}.attn_norm.weight" for layer in range(32))]
    tensors = dict.fromkeys(names, (np.ones(509, np.float32), "F32"))
    keys = {f"llama.{key}": value for key, value in keys.items()} | tokenizer_keys(tiny_tokenizer())
    plan = plan_model(EngineArgs(write_file(path, "llama", keys, tensors)))
    assert {layer.window for layer in plan.attention} == {config.sliding_window if has_window else None}


def test_ollamas_text_gemma3_with_its_names_and_its_false_cap(path):
    keys = {"rope.global.freq_base": 5e4, "rope.local.freq_base": 500.0, "final_logit_softcapping": 30.0}
    keys = WITHOUT_BASES | {f"gemma3.{key}": value for key, value in keys.items()}
    check(path, gemma3(full={"rope_theta": 5e4}, local_base=500.0), keys)


def test_ollamas_gemma3_4b_with_a_tower_and_neither_bases_nor_scaling(path):
    tower = dict.fromkeys(["v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight"], (np.ones(8, np.float32), "F32"))
    keys = WITHOUT_BASES | {"gemma3.attention.layer_norm_rms_epsilon": None}
    check(path, gemma3(34, {"rope_type": "linear", "factor": 8.0}), keys, lambda tensors: tensors.update(tower))


def test_ollamas_names_for_yarn(path):
    keys = {**YARN_KEYS, "beta_fast": 4.0, "beta_slow": 2.0, "extrapolation_factor": 1.0}
    model = gemma3(full={**YARN, "beta_fast": 4.0, "beta_slow": 2.0})
    check(path, model, {f"gemma3.rope.scaling.{key}": value for key, value in keys.items()})


def test_yarn_that_does_not_truncate(path):
    model = tiny_model(rope_parameters={**YARN, "rope_theta": 5000.0, "truncate": False})
    keys = {**YARN_KEYS, "yarn_truncate": False}
    check(path, model, {f"llama.rope.scaling.{key}": value for key, value in keys.items()})


def test_experts_whose_weights_are_not_normalised(path):
    model = tiny_model("qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=32)
    assert not model.config.norm_topk_prob
    check(path, model, {"qwen3moe.norm_top_k_prob": False})


def test_an_embedder_embeds(path):
    expected = save_gguf(path, tiny_model("qwen3", head_dim=32), "F32", keys={"qwen3.pooling_type": 3})
    token_ids = random_token_ids(20)
    with LLM(path, backend="reference", kv_cache_dtype="float32") as llm:
        [result] = llm.embed([{"prompt_token_ids": token_ids}], use_tqdm=False)
    state = expected.model(torch.tensor([token_ids])).last_hidden_state[0, -1].detach()
    torch.testing.assert_close(torch.tensor(result.outputs.embedding), state / state.norm(), atol=1e-4, rtol=0)
    assert plan_model(EngineArgs(path, runner="generate")).tasks == ("generate",)


def test_suppressed_tokens_are_never_sampled(path):
    def likeliest(**arguments):
        with LLM(path, **arguments) as llm:
            [result] = llm.generate("a", SamplingParams(temperature=0, max_tokens=1, logprobs=2), use_tqdm=False)
        [logprobs] = result.outputs[0].logprobs
        return result.outputs[0].token_ids[0], sorted(logprobs, key=lambda token_id: logprobs[token_id].rank)

    save_gguf(path, tiny_model())
    _, (first, second) = likeliest()
    save_gguf(path, tiny_model(), keys={"tokenizer.ggml.suppress_tokens": [first, 10**6]})
    assert likeliest()[0] == second
    assert likeliest(override_generation_config={"suppress_tokens": []})[0] == first


def test_the_scales_of_an_8_bit_cache(path):
    scales = {"blk.1.attn_k.k_scale": 0.5, "blk.1.attn_v.v_scale": 3.0, "blk.0.attn_k.k_scale": -1.0}
    extra = {name: (np.float32([scale]), "F32") for name, scale in scales.items()}
    check(path, tiny_model(), {}, lambda tensors: tensors.update(extra))
    checkpoint = plan_model(EngineArgs(path)).model.open_checkpoint()
    assert [checkpoint.cache_scales(f"model.layers.{layer}.self_attn") for layer in (0, 1)] == [(1, 1), (0.5, 3)]


def test_values_that_change_nothing_pass(path):
    keys = {
        "attention.scale": 0.25,
        "attention.value_length": 16,
        "attention.rope_pattern": [True, True],
        "attention.sliding_window": 2048,
        # llama.cpp saves these two for every architecture, and applies them only in Gemma.
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "logit_scale": 0.0,
        "pooling_type": 0,
        "rope.dimension_count": 16,
        "rope.scaling.finetuned": True,
    }
    check(path, tiny_model("qwen2"), {f"qwen2.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"llama.rope.dimension_count": 8}),
        ("llama", {"llama.attention.value_length": 8}),
        ("llama", {"llama.attention.scale": 0.1}),
        ("llama", {"llama.attention.rope_pattern": [True, False]}),
        ("llama", {"llama.attention.sliding_window_pattern": [True, False], "llama.attention.sliding_window": 8}),
        ("llama", {"llama.attention.sliding_window_pattern": 1, "llama.attention.sliding_window": 8}),
        ("llama", {"llama.logit_scale": 8.0}),
        ("llama", {"llama.nextn_predict_layers": 1}),
        ("llama", {"prism.hadamard.version": 1}),
        ("llama", {"tokenizer.ggml.normalizer.lowercase": True}),
        ("llama", {"tokenizer.ggml.metaspace.prepend_scheme": "first"}),
        ("mixtral", {"llama.expert_group_count": 2}),
        ("mixtral", {"llama.expert_gating_func": 2}),
        ("qwen2", {"qwen2.attention.sliding_window": 8}),
        ("qwen2", {"qwen2.pooling_type": 1}),
        ("gemma2", {"gemma2.rope.freq_base_swa": 500.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_values_are_refused_by_name(path, model_type, keys):
    save_gguf(path, tiny_model(model_type), "F32", keys=keys)
    with pytest.raises(CheckpointError, match=rf"model\.gguf, {re.escape(next(iter(keys)))} is"):
        plan_model(EngineArgs(path))
