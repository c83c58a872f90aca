"""Whole quantised models, against Transformers on the same dequantised weights."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from octavo.weights.forms import FloatWeight
from tests.support.checkpoint_files import edit_tensors, find
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.quantized_models import SCHEMES, save_quantized
from tests.support.text import english_text

LIMIT = 0.01


def divergence(folder, expected_model, token_ids, backend):
    actual = octavo_logprobs(folder, token_ids, backend=backend)
    value = mean_kl(transformers_logprobs(expected_model, token_ids), actual)
    print(f"mean KL {value:.2e}")
    return value


@pytest.mark.parametrize(
    "scheme", ["awq", "gptq-int4-desc-act", "w4a16", "w8a8", "fp8-dynamic", "fp8-block", "nf4-double"]
)
@pytest.mark.slow
def test_smollm2(smollm2, tmp_path, scheme):
    expected = save_quantized(smollm2, tmp_path, scheme, group_size=64)
    token_ids = AutoTokenizer.from_pretrained(tmp_path).encode(english_text())[:256]
    assert divergence(tmp_path, expected, token_ids, "cpu") < LIMIT


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_every_variant(qwen2, tmp_path, scheme, backend):
    """In one layer, a part of each fused op stays in floats."""
    expected = save_quantized(qwen2, tmp_path, scheme, keep=r"1\..*\.(q|gate)_proj")
    if backend == "reference":
        assert_matches_transformers(tmp_path, length=64, expected_model=expected, backend=backend)
    else:
        assert divergence(tmp_path, expected, random_token_ids(64), backend) < LIMIT
    checkpoint = find(tmp_path).open_checkpoint()
    is_float = [isinstance(checkpoint.matrix(f"model.layers.{n}.mlp.gate_proj", 384, 256), FloatWeight) for n in (0, 1)]
    assert is_float == [False, True]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("scheme", ["gptq-int4-desc-act", "w4a16-asymmetric", "w8a8", "fp8-block", "nf4-double"])
def test_widths_that_fit_no_tile(tiny_llama, tmp_path, scheme, backend):
    expected = save_quantized(tiny_llama, tmp_path, scheme, group_size=32)
    assert divergence(tmp_path, expected, random_token_ids(64), backend) < (LIMIT if backend == "cpu" else 1e-6)


def swap_nibbles(words):
    octets = words.view(torch.uint8)
    return (octets << 4 | octets >> 4).view(words.dtype)


def raise_zero_points(words):
    return words + 0x11111111


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("scheme", "suffix", "corrupt"),
    [
        ("awq", "qweight", swap_nibbles),
        ("gptq-int4", "qweight", swap_nibbles),
        ("w4a16", "weight_packed", swap_nibbles),
        ("nf4", "proj.weight", swap_nibbles),
        ("awq", "qzeros", raise_zero_points),
        # Raising those of a symmetric checkpoint makes a valid one of version 2.
        ("gptq-int4-desc-act", "qzeros", raise_zero_points),
        ("w4a16-asymmetric", "weight_zero_point", raise_zero_points),
        ("gptq-int4-desc-act", "g_idx", lambda groups: groups.sort().values),
    ],
)
@pytest.mark.slow
def test_controls_fail(qwen2, tmp_path, scheme, suffix, corrupt, backend):
    expected = save_quantized(qwen2, tmp_path, scheme)
    tensors = load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: corrupt(tensor) for name, tensor in tensors.items() if name.endswith(suffix)})
    assert divergence(tmp_path, expected, random_token_ids(64), backend) > LIMIT
