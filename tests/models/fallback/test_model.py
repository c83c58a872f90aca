import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo import LLM, SamplingParams
from tests.support.checkpoint_files import edit_tensors
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import edit_json, save_tiny_model

FAMILIES = {
    # Logits are scaled, the embedding is tied, and only the mask says which layers have a window.
    "cohere2": {"sliding_window": 21, "sliding_window_pattern": 2, "logit_scale": 0.7},
    # Keys are wider than values, and the experts are stored one by one.
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 20,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
    # Multiplies by the transposes of its matrices.
    "falcon": {},
    "gpt_neox": {"rotary_pct": 0.5},
    # Scales its scores and its residual stream.
    "hyperclovax": {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 0.8},
    "olmo2": {},
    # Learned positions, in a subclass of the embedding.
    "opt": {"ffn_dim": 107, "word_embed_proj_dim": 40},
    # Both soft caps.
    "vaultgemma": {
        "head_dim": 12,
        "sliding_window": 21,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_tiny_model(tmp_path_factory.mktemp(name), name, **values) for name, values in FAMILIES.items()}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(models, family, backend):
    assert_matches_transformers(models[family], length=70, chunk_size=25, backend=backend)


@pytest.mark.slow
def test_two_engines_each_give_a_batch_what_its_requests_get_alone(models):
    shared = random_token_ids(40)
    prompts = [{"prompt_token_ids": shared[:count] + random_token_ids(5, seed=count)} for count in (40, 1, 35, 18)]
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)
    engines = {name: LLM(models[name], max_num_batched_tokens=24) for name in ("cohere2", "deepseek_v3")}
    batches = {name: llm.generate(prompts, params, use_tqdm=False) for name, llm in engines.items()}
    for name, llm in engines.items():
        for prompt, batched in zip(prompts, batches[name], strict=True):
            (alone,) = llm.generate(prompt, params, use_tqdm=False)
            assert alone.num_cached_tokens >= (len(alone.prompt_token_ids) - 1) // 16 * 16
            assert alone.outputs[0].token_ids == batched.outputs[0].token_ids
            assert alone.outputs[0].cumulative_logprob == pytest.approx(batched.outputs[0].cumulative_logprob, abs=1e-4)
        expected = transformers_logprobs(models[name], [*alone.prompt_token_ids, *alone.outputs[0].token_ids])
        assert expected[-6:-1].argmax(1).tolist() == list(alone.outputs[0].token_ids)


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [({"hidden_act": "mish"}, {}, "hidden_act must be one of"), ({}, {"model_impl": "transformers"}, "model_impl")],
)
def test_a_native_family_falls_back_and_says_why(tmp_path, caplog, monkeypatch, settings, arguments, reason):
    monkeypatch.setattr(logging.getLogger("octavo"), "propagate", True)
    assert_matches_transformers(save_tiny_model(tmp_path, **settings), length=30, **arguments)
    assert any("slower path" in message and reason in message for message in caplog.messages)


def test_weights_may_be_16_bits_or_quantised(tmp_path):
    model, token_ids = save_tiny_model(tmp_path, "olmo2", dtype=torch.bfloat16), random_token_ids(40)
    expected = transformers_logprobs(model, token_ids)
    plain, quantised = (
        mean_kl(expected, octavo_logprobs(model, token_ids, quantization=name)) for name in (None, "int8")
    )
    assert plain < quantised < 5e-3


def test_old_checkpoints_load(tmp_path):
    model = save_tiny_model(tmp_path / "neox", "gpt_neox", rotary_pct=0.5)
    masks = {f"gpt_neox.layers.0.attention.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    edit_tensors(tmp_path / "neox", masks)
    assert_matches_transformers(model, length=20)

    model, path = save_tiny_model(tmp_path / "opt", "opt", **FAMILIES["opt"]), tmp_path / "opt" / "model.safetensors"
    save_file(
        {name.removeprefix("model."): tensor.clone() for name, tensor in load_file(path).items()},
        path,
        {"format": "pt"},
    )
    edit_tensors(tmp_path / "opt", {"decoder.layers.0.self_attn.masked_bias": torch.ones(1)})
    assert_matches_transformers(model, length=20)


def test_a_quantised_checkpoint_loads(tmp_path):
    source = save_tiny_model(tmp_path / "floats", "olmo2", hidden_size=192, intermediate_size=128)
    expected = save_quantized(source, tmp_path / "awq", "awq", group_size=32)
    token_ids = random_token_ids(40)
    actual = octavo_logprobs(tmp_path / "awq", token_ids, backend="reference", kv_cache_dtype="float32")
    torch.testing.assert_close(actual, transformers_logprobs(expected, token_ids), atol=2e-4, rtol=0)


def test_tied_matrices_that_differ_are_not_tied(tmp_path):
    model = save_tiny_model(tmp_path, "olmo2")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(model, length=20)
