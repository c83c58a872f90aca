import pytest
import torch

pytest.importorskip("triton")

from octavo.ops.cuda.triton_rope import TritonRope
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.attention import split_and_rotate
from octavo.ops.reference.norm import normalizer
from tests.support.cuda import make_target

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def make_norms(kind, size):
    if kind is None:
        return []
    centers = kind == "layer"
    return [Norm(torch.randn(size), epsilon, torch.randn(size) if centers else None, centers) for epsilon in (0.1, 0.5)]


def make_cache(target, spec, cache):
    return torch.full((2, 2, 16, spec.kv_heads, spec.head_size), 3.0).to(cache.dtype).to(target.device)


# The interpreter truncates to bfloat16, so it may be off by a whole step.
@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 1e-6), (torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize(
    ("size", "pairs", "norm"), [(64, 32, None), (80, 10, "layer"), (12, 0, "rms"), (256, 128, "rms"), (8, 0, None)]
)
def test_rotation_and_cache_write(dtype, step, size, pairs, norm):
    torch.manual_seed(0)
    target, spec, cache = make_target(dtype), AttentionSpec(6, 3, size, 1.0), CacheSpec(dtype, 16, 0.5, 3.0)
    norms = make_norms(norm, size)
    # Rows are further apart than they are long.
    qkv = torch.randn(5, 12 * size + 3).to(target.device, dtype)[:, 3:]
    angles = torch.rand(5, 2 * pairs + 1).to(target.device)[:, 1:]
    before = qkv.clone()
    expected = split_and_rotate(spec, qkv.float().cpu(), angles.cpu(), [normalizer(norm) for norm in norms])

    rope, stored = TritonRope(target, spec, norms), make_cache(target, spec, cache)
    slots = torch.tensor([31, -1, 0, 16, 7], dtype=torch.int32)
    queries = rope.rotate_into_cache(qkv, angles, slots.to(target.device), *stored, cache)
    wanted = torch.full((2, 32, 3, size), 3.0)
    wanted[:, slots[slots >= 0].long()] = torch.stack([expected[1] / 0.5, expected[2] / 3.0])[:, slots >= 0]
    results = [*rope.rotate(qkv, angles), queries, stored.flatten(1, 2)]
    torch.testing.assert_close(
        [x.float().cpu() for x in results], [*expected, expected[0], wanted], atol=1e-5, rtol=step
    )
    assert torch.equal(qkv, before)


@pytest.mark.parametrize("dtype", [torch.float16, *FLOAT8], ids=str)
def test_the_cache_rounds_as_torch_does_and_only_8_bits_saturate(target, dtype):
    grids = [torch.arange(127, dtype=torch.uint8).view(kind).float() for kind in FLOAT8]
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2 for grid in grids])
    others = torch.tensor([1e9, torch.inf, torch.nan, 65519, 2049, 2051, 1e-40])
    values = torch.cat([*grids, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), others])
    values = torch.cat([values, -values, torch.randn(4096) * torch.logspace(-9, 5, 4096)])[:4096].view(16, 256)
    spec, cache = AttentionSpec(1, 1, 256, 1.0), CacheSpec(dtype, 16)
    stored, slots = make_cache(target, spec, cache), torch.arange(16, dtype=torch.int32, device=target.device)
    qkv = values.repeat(1, 3).to(target.device)
    TritonRope(target, spec).rotate_into_cache(qkv, qkv[:, :0], slots, *stored, cache)
    limit = torch.finfo(dtype).max if dtype in FLOAT8 else torch.inf
    expected = values.clamp(-limit, limit).to(dtype).float().expand(2, 16, 256)
    torch.testing.assert_close(stored.cpu().float()[:, 0, :, 0], expected, atol=0, rtol=0, equal_nan=True)
