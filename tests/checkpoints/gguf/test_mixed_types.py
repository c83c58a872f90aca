"""Whole models whose matrices take every quantised type in turn, as in the "dynamic" files."""

import copy

import pytest

from octavo import LLM
from octavo.lora.request import LoRARequest
from tests.support import gguf_models
from tests.support.gguf_blocks import QUANTIZED, random_blocks
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.peft_adapters import SCORED, assert_matches, peft_model, save_adapter

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
EXACT = {"backend": "reference", "kv_cache_dtype": "float32"}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def any_type(monkeypatch):
    monkeypatch.setattr(gguf_models, "quantize", lambda values, name, seed: random_blocks(values.shape, name, seed))


def test_experts_on_both_back_ends(tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "norm_topk_prob": True}
    model = gguf_models.tiny_model("qwen3_moe", num_hidden_layers=3, head_dim=64, **SIZES, **experts)
    path, token_ids = tmp_path / "model.gguf", random_token_ids(40)
    expected = gguf_models.save_gguf(path, model, QUANTIZED[::-1])
    assert_matches_transformers(path, length=20, expected_model=expected, **EXACT)
    assert mean_kl(transformers_logprobs(expected, token_ids), octavo_logprobs(path, token_ids, backend="cpu")) < 1e-3


def test_two_ranks_with_an_adapter(tmp_path):
    """The ranks cut the attention's output matrix inside a block."""
    path, types = tmp_path / "model.gguf", ["IQ3_S", "Q2_K", "NVFP4", "IQ1_M", "Q3_K", "IQ4_XS", "IQ2_XS", "MXFP4"]
    expected = gguf_models.save_gguf(path, gguf_models.tiny_model(**SIZES), types)
    adapter = save_adapter(tmp_path / "adapter", copy.deepcopy(expected))
    prompt = {"prompt_token_ids": random_token_ids(12)}
    with LLM(str(path), tensor_parallel_size=2, enable_lora=True, max_model_len=64, **EXACT) as llm:
        (output,) = llm.generate(prompt, SCORED, lora_request=LoRARequest("one", 1, adapter))
    assert_matches(output, peft_model(expected, adapter))
