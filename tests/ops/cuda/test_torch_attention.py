from dataclasses import replace

import pytest
import torch

from octavo.ops.cuda import torch_attention
from octavo.ops.cuda.torch_attention import TorchAttention, torch_packed_attention
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.attention import attend_packed
from tests.support.paged_steps import BLOCK_COUNT, MIXED_STEPS, ComparedLayer, Sequences, on_device, padded

SPECS = [
    AttentionSpec(6, 2, 64, 0.2),
    AttentionSpec(7, 1, 10, 0.5),
    AttentionSpec(3, 3, 80, 0.2, window=20),
    AttentionSpec(4, 2, 256, 0.1, window=40, soft_cap=2.0),
    AttentionSpec(2, 1, 16, 0.4, window=1),
]
FLOAT_CACHE = CacheSpec(torch.float32, 16)


def compared(target, spec, cache=FLOAT_CACHE, head_norms=(), tolerance=3e-5):
    layer = TorchAttention(target, spec, cache, head_norms)
    return ComparedLayer(layer, target, spec, cache, head_norms, tolerance=tolerance)


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(torch_attention, "_SCORES_AT_ONCE", 5000)
        monkeypatch.setattr(torch_attention, "_KEYS_AT_ONCE", 10000)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.query_heads}x{spec.head_size}")
@pytest.mark.slow
def test_mixed_steps_over_a_cache_of_stale_nans(target, spec, pieces):
    layer, sequences = compared(target, spec), Sequences(16)
    qkv, angles = layer.inputs(BLOCK_COUNT * 16)
    layer.layer._cache.write(qkv * torch.nan, angles, torch.arange(len(qkv), device=target.device))
    for spans in MIXED_STEPS:
        layer.check(sequences.batch(spans))


@pytest.mark.parametrize(
    ("dtype", "cache", "tolerance"),
    [
        (torch.float32, CacheSpec(torch.float8_e4m3fn, 32, key_scale=2**-7, value_scale=0.25), 1e-4),
        (torch.float16, CacheSpec(torch.float8_e5m2, 16, key_scale=2.0), 1e-2),
        (torch.float16, CacheSpec(torch.float32, 48), 1e-2),
        (torch.bfloat16, CacheSpec(torch.bfloat16, 16), 5e-2),
    ],
    ids=str,
)
@pytest.mark.parametrize("spec", [SPECS[1], SPECS[3]], ids=["plain", "capped"])
@pytest.mark.slow
def test_types_and_scales(target, spec, dtype, cache, tolerance):
    layer = compared(replace(target, dtype=dtype), spec, cache, tolerance=tolerance)
    sequences = Sequences(cache.block_size)
    for spans in MIXED_STEPS:
        layer.check(sequences.batch(spans))


def test_head_norms_padding_and_an_empty_step(target):
    layer = compared(target, SPECS[0], head_norms=[Norm(torch.rand(64) + 0.5, 1e-6) for _ in range(2)])
    sequences = Sequences(16)
    layer.check(sequences.batch(MIXED_STEPS[0]))
    host = sequences.batch({0: (70, 71), 1: (31, 32)})
    layer.check(host, on_device(padded(host, 4), target.device))
    layer.check(sequences.batch({}))


def test_lengths_are_read_once_a_step_even_from_refilled_buffers(target, monkeypatch):
    layers, sequences = [compared(target, spec) for spec in (SPECS[0], SPECS[2], SPECS[0])], Sequences(16)
    reads, step_type = [], torch_attention._Step
    monkeypatch.setattr(torch_attention, "_Step", lambda lists: reads.append(lists[0]) or step_type(lists))
    batch = None
    for position in range(3):
        host = sequences.batch({0: (position, position + 1), 1: (position, position + 1)})
        batch = batch or on_device(host, target.device)
        for buffer, values in zip(batch, host, strict=True):
            buffer.copy_(torch.tensor(values))
        for layer in layers:
            layer.check(host, batch)
    assert reads == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("spec", [AttentionSpec(3, 3, 80, 0.2), AttentionSpec(4, 2, 18, 0.4, soft_cap=3.0)], ids=str)
@pytest.mark.parametrize("pairs", [0, 9])
@pytest.mark.slow
def test_packed_attention(target, spec, pairs, pieces):
    attend = torch_packed_attention(target, spec)
    for borders in ([0], [0, 7], [0, 1, 17, 33, 49, 65, 65, 200, 216]):
        qkv = torch.randn(borders[-1], (spec.query_heads + 2 * spec.kv_heads) * spec.head_size)
        inputs = qkv, torch.randn(borders[-1], 2 * pairs), torch.tensor(borders, dtype=torch.int32)
        output = attend(*(part.to(target.device) for part in inputs))
        torch.testing.assert_close(output.cpu(), attend_packed(spec, *inputs), atol=5e-5, rtol=0)
