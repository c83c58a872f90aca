import pytest
import torch

from tests.support.logits import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model

CASES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_float32(tmp_path, case, backend):
    model_type, settings = CASES[case]
    assert_matches_transformers(save_tiny_model(tmp_path, model_type, **settings), backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits(tmp_path, dtype, backend):
    model = save_tiny_model(tmp_path, "qwen2", dtype=dtype)
    # The float16 cache is the only rounding, and float32 takes that away too.
    assert_matches_transformers(model, backend=backend, tolerance=0.02)
    assert_matches_transformers(model, backend=backend, dtype="float32")
