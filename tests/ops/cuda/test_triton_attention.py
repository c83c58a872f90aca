import random
from array import array
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from octavo.executor.batch import pack_batch
from octavo.ops.cuda import triton_attention
from octavo.ops.cuda.triton_attention import TritonAttention, triton_packed_attention
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm
from octavo.ops.reference.attention import attend_packed
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import Chunk
from tests.support.cuda import make_target

BLOCKS = 100
# Values are about 1. The interpreter truncates to bfloat16, which doubles that type's error.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 6e-2}
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def random_qkv(target, spec, token_count):
    return torch.randn(token_count, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size).to(target.dtype)


def random_angles(token_count, pairs):
    angles = torch.randn(token_count, pairs)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Layers:
    """The same layer in Triton and in the reference. Triton's cache starts full of NaN."""

    def __init__(self, target, spec, cache, head_norms=(), pairs=None):
        torch.manual_seed(0)
        self.target, self.spec, self.cache = target, spec, cache
        self.pairs = spec.head_size // 2 - 1 if pairs is None else pairs
        self.ours = TritonAttention(target, spec, cache, head_norms)
        self.reference = ReferenceOps().paged_attention(spec, cache, head_norms)
        for layer in (self.ours, self.reference):
            layer.allocate(BLOCKS)
        self.stored = [table.view(torch.uint8) for table in self.ours._cache.pages]
        for table in self.stored:
            table.fill_(255)
        self.free, self.tables = random.Random(0).sample(range(BLOCKS), BLOCKS), {}

    def pack(self, spans):
        """`spans` maps a sequence's index to the start and the end of its tokens."""
        chunks = []
        for index, (start, end) in spans.items():
            table = self.tables.setdefault(index, array("i"))
            while len(table) * self.cache.block_size < end:
                table.append(self.free.pop())
            chunks.append(Chunk(index, start, [0] * (end - start), table, False))
        batch = Batch(*map(torch.from_numpy, pack_batch(chunks, [], self.cache.block_size)))
        return random_qkv(self.target, self.spec, len(batch.slots)), random_angles(len(batch.slots), self.pairs), batch

    def remember(self, *lengths):
        """Fill both caches from the reference, since a long prompt is slow under the interpreter."""
        qkv, angles, batch = self.pack({index: (0, length) for index, length in enumerate(lengths)})
        self.reference(qkv.float(), angles, batch)
        slots = batch.slots.long()
        for table, entries in zip(self.stored, self.reference._cache[slots].unbind(1), strict=True):
            table.flatten(0, 1)[slots] = entries.to(table.device)

    def run(self, qkv, angles, batch):
        device = self.target.device
        output = self.ours(qkv.to(device), angles.to(device), Batch(*(field.to(device) for field in batch)))
        assert output.dtype == self.target.dtype
        return output.cpu().float()

    def compare(self, output, qkv, angles, batch):
        tolerance = max(TOLERANCES[self.target.dtype], TOLERANCES.get(self.cache.dtype, 0))
        torch.testing.assert_close(output, self.reference(qkv.float(), angles, batch), atol=tolerance, rtol=0)

    def check(self, spans):
        inputs = self.pack(spans)
        self.compare(self.run(*inputs), *inputs)


@pytest.fixture
def grids(monkeypatch):
    """The grid of each launch of the attention kernel."""
    seen, kernel = [], triton_attention.attend

    class Spy:
        def __getitem__(self, grid):
            seen.append(grid)
            return kernel[grid]

    monkeypatch.setattr(triton_attention, "attend", Spy())
    return seen


@pytest.mark.parametrize(
    ("spec", "dtype", "cache_dtype", "block_size"),
    [
        (AttentionSpec(6, 2, 64, 0.15), torch.float32, torch.float32, 16),
        (AttentionSpec(7, 1, 12, 0.4), torch.float32, torch.float16, 48),
        (AttentionSpec(2, 2, 80, 0.1, window=40), torch.float32, torch.float32, 32),
        (AttentionSpec(2, 1, 256, 0.1, window=70, soft_cap=2.0), torch.float32, torch.float32, 16),
        (AttentionSpec(7, 1, 128, 0.1), torch.float16, torch.float16, 16),
        (AttentionSpec(4, 2, 96, 0.1, window=33, soft_cap=50.0), torch.float16, torch.float32, 16),
        (AttentionSpec(4, 1, 8, 0.3, window=1), torch.float16, torch.float16, 16),
        (AttentionSpec(4, 1, 64, 0.15), torch.bfloat16, torch.bfloat16, 16),
        (AttentionSpec(2, 1, 256, 0.06, window=70, soft_cap=5.0), torch.bfloat16, torch.float16, 128),
    ],
    ids=lambda value: f"{value.query_heads}x{value.head_size}" if isinstance(value, AttentionSpec) else str(value),
)
@pytest.mark.slow
def test_mixed_prefill_and_decode(spec, dtype, cache_dtype, block_size):
    layers = Layers(make_target(dtype), spec, CacheSpec(cache_dtype, block_size))
    layers.remember(60, 128)
    layers.check({2: (0, 1), 0: (60, 95), 1: (128, 129), 3: (0, 3)})
    layers.check({0: (95, 96), 3: (3, 4)})


def test_a_prompt_alone_with_head_norms(target):
    norms = [Norm(torch.rand(24) + 0.5, 1e-6), Norm(torch.rand(24) + 0.5, 1e-6)]
    Layers(target, AttentionSpec(2, 1, 24, 0.2), CacheSpec(torch.float32, 16), norms).check({0: (0, 70)})


def test_a_group_that_is_larger_than_a_tile(target):
    layers = Layers(target, AttentionSpec(71, 1, 16, 0.3), CacheSpec(torch.float32, 16))
    layers.check({0: (0, 2), 1: (0, 1)})
    layers.check({0: (2, 3), 1: (1, 2)})


@pytest.mark.parametrize(("dtype", "window"), [(torch.float16, None), (torch.float16, 600), (torch.float32, 513)])
@pytest.mark.slow
def test_long_contexts_are_split(grids, dtype, window):
    target = replace(make_target(dtype), multiprocessor_count=8)
    layers = Layers(target, AttentionSpec(2, 1, 32, 0.5, window), CacheSpec(dtype, 16))
    layers.remember(1020, 300)
    layers.check({1: (300, 301), 0: (1020, 1027), 2: (0, 1)})
    layers.check({0: (1027, 1028)})
    assert [splits > 1 for _, _, splits in grids] == [True, True, True]


def test_a_window_reads_nothing_before_it(target):
    layers = Layers(target, AttentionSpec(2, 1, 16, 0.3, window=21), CacheSpec(torch.float32, 16))
    layers.remember(100, 100)
    for index in (0, 1):
        for table in layers.stored:
            table[layers.tables[index][:5].tolist()] = 255
    layers.check({0: (100, 101), 1: (100, 120)})


@pytest.mark.parametrize("cache_dtype", FLOAT8, ids=str)
@pytest.mark.parametrize(("dtype", "capability"), [(torch.float32, 80), (torch.float16, 89), (torch.bfloat16, 80)])
@pytest.mark.slow
def test_an_8_bit_cache_with_scales(dtype, capability, cache_dtype):
    cache = CacheSpec(cache_dtype, 16, key_scale=0.007, value_scale=0.3)
    # With no rotation, both sides round the very same keys.
    layers = Layers(make_target(dtype, capability), AttentionSpec(2, 1, 64, 0.15), cache, pairs=0)
    layers.remember(30, 70)
    layers.check({0: (30, 40), 1: (70, 71)})


@pytest.mark.parametrize("cache_dtype", FLOAT8, ids=str)
@pytest.mark.parametrize("capability", [80, 89])
def test_every_8_bit_value_comes_back_exactly(capability, cache_dtype):
    values = torch.arange(256, dtype=torch.uint8).view(cache_dtype).half().nan_to_num(0, 0, 0)
    layers = Layers(make_target(torch.float16, capability), AttentionSpec(1, 1, 256, 1.0), CacheSpec(cache_dtype, 16))
    qkv, angles, batch = layers.pack({0: (0, 1)})
    qkv[0, 512:] = values
    assert torch.equal(layers.run(qkv, angles, batch)[0], values.float())


@pytest.mark.parametrize("multiprocessor_count", [1, 4], ids=["whole", "split"])
def test_a_padded_batch_for_a_graph(target, grids, monkeypatch, multiprocessor_count):
    target = replace(target, multiprocessor_count=multiprocessor_count)
    layers = Layers(target, AttentionSpec(2, 1, 16, 0.3, window=200), CacheSpec(torch.float32, 16))
    layers.remember(150, 4)

    def pad(field, value, length):
        return torch.cat([field, field.new_full((length - len(field), *field.shape[1:]), value)])

    for spans in ({0: (150, 151), 1: (4, 5)}, {1: (5, 6)}):
        qkv, angles, batch = layers.pack(spans)
        padded = batch._replace(
            slots=pad(batch.slots, -1, 4),
            query_starts=torch.arange(5, dtype=torch.int32),
            sequence_lengths=pad(batch.sequence_lengths, 0, 4),
            block_starts=pad(batch.block_starts, batch.block_starts[-1], 5),
            block_ids=pad(batch.block_ids, 2**30, 64),
        )
        before = layers.stored[0].clone()
        with monkeypatch.context() as patch:
            for name in ("item", "tolist", "__bool__", "__int__", "__index__"):
                patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("waited for the device"))
            output = layers.run(pad(qkv, 1.0, 4), pad(angles, 1.0, 4), padded)
        layers.compare(output[: len(spans)], qkv, angles, batch)
        assert not output[len(spans) :].any()
        assert (layers.stored[0] != before).flatten(2).any(2).sum() == len(spans)
    assert grids[0] == grids[1]
    assert (grids[0][2] > 1) == (multiprocessor_count > 1)


def test_no_tokens(target):
    spec, starts = AttentionSpec(2, 1, 16, 0.3), torch.zeros(1, dtype=torch.int32, device=target.device)
    qkv, none = torch.empty(0, 64, device=target.device), starts[:0]
    batch = Batch(none, none, none, starts, none, starts, none, none)
    assert TritonAttention(target, spec, CacheSpec(torch.float16, 16))(qkv, qkv[:, :16], batch).shape == (0, 32)
    assert triton_packed_attention(target, spec)(qkv, qkv[:, :16], starts).shape == (0, 32)


def test_a_head_that_is_too_large_is_refused(target):
    with pytest.raises(NotImplementedError, match="up to 512, not 576"):
        TritonAttention(target, AttentionSpec(1, 1, 576, 1.0), CacheSpec(torch.float16, 16))


@pytest.mark.parametrize(
    ("spec", "dtype", "pairs", "starts"),
    [
        (AttentionSpec(4, 2, 18, 0.3, soft_cap=3.0), torch.float32, 4, [0, 1, 17, 17, 57]),
        (AttentionSpec(2, 2, 72, 0.1), torch.float32, 0, [0, 32, 39]),
        (AttentionSpec(2, 2, 80, 0.1), torch.float16, 40, [0, 150, 214]),
        (AttentionSpec(2, 2, 64, 0.1), torch.bfloat16, 0, [0, 70]),
    ],
)
@pytest.mark.slow
def test_packed_attention(spec, dtype, pairs, starts):
    torch.manual_seed(0)
    target = make_target(dtype)
    qkv, angles = random_qkv(target, spec, starts[-1]), random_angles(starts[-1], pairs)
    starts = torch.tensor(starts, dtype=torch.int32)
    output = triton_packed_attention(target, spec)(*(x.to(target.device) for x in (qkv, angles, starts)))
    expected = attend_packed(spec, qkv.float(), angles, starts)
    torch.testing.assert_close(output.cpu().float(), expected, atol=TOLERANCES[dtype], rtol=0)
