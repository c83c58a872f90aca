from dataclasses import replace

import pytest
import torch

pytest.importorskip("cuda.bindings")

from octavo.ops.cuda.nvrtc_attention import NvrtcAttention, NvrtcRope
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.paged_steps import BLOCK_COUNT, MIXED_STEPS, ComparedLayer, Sequences, on_device, padded

pytestmark = [pytest.mark.usefixtures("target", "nvrtc"), pytest.mark.slow]
F32, F16, BF16, E4M3, E5M2 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
NORMS = [Norm(torch.linspace(0.5, 1.5, 80), 0.1, torch.linspace(-1, 1, 80), True), *[Norm(torch.ones(80), 0.3)] * 2]


@pytest.mark.parametrize(
    ("spec", "dtype", "cache", "norms", "tolerance"),
    [
        (AttentionSpec(7, 1, 128, 0.1), F16, CacheSpec(F16, 16), (), 4e-3),
        (AttentionSpec(6, 2, 12, 0.4, window=1), F32, CacheSpec(F32, 48), (), 2e-5),
        (AttentionSpec(2, 2, 80, 0.1, window=40, has_sinks=True), F32, CacheSpec(F32, 32), NORMS, 2e-5),
        (AttentionSpec(2, 1, 256, 0.1, window=135, soft_cap=2.0), F32, CacheSpec(E4M3, 16, 0.02, 0.5), (), 2e-5),
        (AttentionSpec(3, 1, 512, 0.04), BF16, CacheSpec(BF16, 16), (), 4e-2),
        (AttentionSpec(2, 1, 8, 0.3), F32, CacheSpec(E5M2, 16, 2.0, 0.1), (), 2e-5),
    ],
)
def test_prompts_beside_decoding_and_then_a_padded_step_with_split_keys(spec, dtype, cache, norms, tolerance):
    target = replace(make_target(dtype), multiprocessor_count=40)
    sinks = torch.randn(spec.query_heads) + 3 if spec.has_sinks else None
    layer = NvrtcAttention(target, spec, cache, norms, sinks)
    compared, sequences = ComparedLayer(layer, target, spec, cache, tolerance=tolerance), Sequences(cache.block_size)
    compared.reference = ReferenceOps().paged_attention(spec, cache, norms, sinks)
    compared.reference.allocate(BLOCK_COUNT)
    # A slot that is read before it is written gives NaN.
    layer._cache._bytes.fill_(255)
    for spans in MIXED_STEPS:
        compared.check(sequences.batch(spans))
    host = sequences.batch({0: (145, 146), 3: (21, 22)})
    compared.check(host, on_device(padded(host, 4), target.device))


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, E5M2], ids=str)
def test_the_cache_rounds_as_torch_does_and_only_8_bits_saturate(target, dtype):
    grids = [torch.arange(127, dtype=torch.uint8).view(kind).float() for kind in (E4M3, E5M2)]
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2 for grid in grids])
    others = torch.tensor([1e9, torch.inf, torch.nan, 65519, 2049, 2051, 257, 259, 1e-40])
    values = torch.cat([*grids, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), others])
    values = torch.cat([values, -values, torch.randn(4096) * torch.logspace(-9, 5, 4096)])[:4096].view(16, 256)
    stored = torch.zeros(2, 1, 16, 1, 256).to(dtype).to(target.device)
    qkv, slots = values.repeat(1, 3).to(target.device), torch.arange(16, dtype=torch.int32, device=target.device)
    NvrtcRope(target, AttentionSpec(1, 1, 256, 1.0), CacheSpec(dtype, 16))(qkv, qkv[:, :0], slots, *stored)
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    expected = values.clamp(-limit, limit).to(dtype).float().expand(2, 16, 256)
    torch.testing.assert_close(stored.cpu().float()[:, 0, :, 0], expected, atol=0, rtol=0, equal_nan=True)
