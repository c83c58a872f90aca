import random
from array import array
from itertools import pairwise

import numpy as np
import pytest
import torch

from octavo.executor.batch import pack_batch
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import NO_BLOCK, Chunk
from tests.support.ops import assert_matches_reference

BLOCKS = 120
SPECS = [
    AttentionSpec(6, 2, 64, 0.3),
    AttentionSpec(7, 1, 10, 0.5),
    AttentionSpec(3, 3, 80, 0.2, window=40),
    AttentionSpec(4, 2, 256, 0.2, window=300, soft_cap=5.0),
    AttentionSpec(50, 1, 18, 0.4, window=1),
]


class Layer:
    """One attention layer and the block tables of its sequences."""

    def __init__(self, ops, spec, cache):
        self.ops, self.cache, self.tables = ops, cache, {}
        self.free = random.Random(0).sample(range(BLOCKS), BLOCKS)
        self.attention = attention = ops.paged_attention(spec, cache)
        attention.allocate(BLOCKS)
        # Rotates all but the last two dimensions.
        angles = ops.rotary_angles(100 ** -torch.linspace(0, 1, spec.head_size // 2 - 1), 1.0)
        self.program = ops.program(
            lambda qkv, *batch: attention(qkv, angles(Batch(*batch).positions), Batch(*batch)), 1 + len(Batch._fields)
        )

    def step(self, sequences, spans):
        """`spans` maps a sequence's index to the start and the end of the tokens to compute."""
        chunks = []
        for index, (start, end) in spans.items():
            table = self.tables.setdefault(index, array("i"))
            while len(table) * self.cache.block_size < end:
                table.append(self.free.pop())
            chunks.append(Chunk(index, start, [0] * (end - start), table, False))
        qkv = self.ops.from_tensor(torch.cat([sequences[index][slice(*span)] for index, span in spans.items()]))
        return self.ops.to_tensor(self.program(qkv, *pack_batch(chunks, [], self.cache.block_size)))


def random_sequences(spec, *lengths):
    return [torch.randn(length, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size) for length in lengths]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.query_heads}x{spec.head_size}")
@pytest.mark.parametrize(
    ("cache", "tolerance"), [(CacheSpec(torch.float32, 16), 3e-5), (CacheSpec(torch.float16, 48), 3e-3)]
)
@pytest.mark.slow
def test_mixed_prefill_and_decode(cpu, spec, cache, tolerance):
    sequences = random_sequences(spec, 600, 258, 3)
    ours, reference = Layer(cpu, spec, cache), Layer(ReferenceOps(), spec, cache)
    for spans in (
        {0: (0, 250), 1: (0, 255), 2: (0, 1)},
        {0: (250, 598), 1: (255, 256), 2: (1, 2)},
        {1: (256, 257), 0: (598, 599)},
        {0: (599, 600)},
    ):
        torch.testing.assert_close(
            ours.step(sequences, spans), reference.step(sequences, spans), atol=tolerance, rtol=0
        )


@pytest.mark.parametrize("spec", SPECS[:4], ids=lambda spec: f"{spec.query_heads}x{spec.head_size}")
@pytest.mark.slow
def test_decode_has_the_bits_of_prefill_even_over_stale_nans(cpu, spec):
    cache = CacheSpec(torch.float16, 16)
    sequences = random_sequences(spec, 530)
    whole = Layer(cpu, spec, cache).step(sequences, {0: (0, 530)})

    layer = Layer(cpu, spec, cache)
    layer.step([sequences[0] * torch.nan], {0: (0, 530)})
    borders = [0, 1, 2, 45, 255, 256, 257, 505, 514, 529, 530]
    pieces = [layer.step(sequences, {0: span}) for span in pairwise(borders)]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.float16, 65504), (torch.float8_e4m3fn, 1e9), (torch.float8_e5m2, 1e9)], ids=str
)
def test_the_cache_rounds_as_torch_does_and_8_bits_saturate(cpu, dtype, largest):
    ties_and_limits = torch.tensor([largest, -largest, 65503, 0, 2049, 2051, 17, 19, 9, 11, 2**-10, 3 * 2**-10])
    values, limit = torch.cat([torch.randn(500) * torch.logspace(-9, 4, 500), ties_and_limits]), torch.finfo(dtype).max
    sequences = [torch.cat([torch.zeros(1024), values])[None]]
    output = Layer(cpu, AttentionSpec(1, 1, 512, 1.0), CacheSpec(dtype, 16)).step(sequences, {0: (0, 1)})
    assert torch.equal(output[0], values.clamp(-limit, limit).to(dtype).float())


@pytest.mark.parametrize("exponent", [18, 70, -22, -70])
@pytest.mark.slow
def test_a_float16_cache_has_the_range_of_float32(cpu, exponent):
    spec, cache, length = AttentionSpec(2, 2, 22, 0.3), CacheSpec(torch.float16, 16), 270
    # Each token and head has a magnitude of its own, and the queries make up for that of the keys.
    exponents = torch.tensor([-1, -1, 1, 1, 1, 1]) * exponent - torch.randint(4, (length, 6))
    sequences = [(torch.randn(length, 6, 22) * 2.0 ** exponents[..., None]).flatten(1)]
    expected = Layer(ReferenceOps(), spec, CacheSpec(torch.float32, 16)).step(sequences, {0: (0, length)})
    for ops in (ReferenceOps(), cpu):
        whole = Layer(ops, spec, cache).step(sequences, {0: (0, length)})
        torch.testing.assert_close(whole, expected, atol=3e-3 * 2.0**exponent, rtol=0)

    layer = Layer(cpu, spec, cache)
    layer.step([sequences[0] * torch.inf], {0: (0, length)})
    assert torch.equal(torch.cat([layer.step(sequences, {0: span}) for span in pairwise([0, 1, 255, 257, 270])]), whole)


def test_an_infinite_value_does_not_become_finite(cpu):
    token = torch.ones(1, 3 * 18)
    token[0, -1] = torch.inf
    for ops in (cpu, ReferenceOps()):
        layer = Layer(ops, AttentionSpec(1, 1, 18, 1.0), CacheSpec(torch.float16, 16))
        assert not layer.step([token], {0: (0, 1)})[0, -1].isfinite()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.slow
def test_an_8_bit_cache_with_scales(cpu, dtype):
    spec, cache = SPECS[0], CacheSpec(dtype, 16, key_scale=0.007, value_scale=0.3)
    assert 4 * cpu.cache_block_bytes(spec, cache) == cpu.cache_block_bytes(spec, CacheSpec(torch.float32, 16))
    sequences = random_sequences(spec, 300)
    ours, reference = Layer(cpu, spec, cache), Layer(ReferenceOps(), spec, cache)
    for spans in ({0: (0, 299)}, {0: (299, 300)}):
        torch.testing.assert_close(ours.step(sequences, spans), reference.step(sequences, spans), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_native", [True, False])
def test_groups_share_memory_and_a_freed_block_changes_no_bit(cpu, is_native, dtype):
    ops, spec = cpu if is_native else ReferenceOps(), SPECS[2]
    [qkv] = random_sequences(spec, 246)
    alone = Layer(ops, spec, CacheSpec(dtype, 16))
    expected = [alone.step([qkv], {0: span}) for span in ((0, 218), (218, 246))]
    first, second = (Layer(ops, spec, CacheSpec(dtype, 16, group=group)) for group in range(2))
    second.attention.share_memory(first.attention)

    def step(layer, rows, start, table):
        batch = pack_batch([Chunk(0, start, [0] * len(rows), array("i", table), False)], [], 16, 2)
        return ops.to_tensor(layer.program(ops.from_tensor(rows), *batch))

    table = list(range(32))
    assert torch.equal(step(second, qkv[:218], 0, table), expected[0])
    # The window now starts at position 179. The first group takes over the second's 11 blocks before it.
    step(first, torch.full_like(qkv[:176], torch.nan), 0, [block for block in table[1:22:2] for _ in range(2)])
    step(first, torch.full_like(qkv[:16], torch.nan), 0, [0, 0])
    assert torch.equal(step(second, qkv[218:], 218, [NO_BLOCK] * 22 + table[22:]), expected[1])
    assert step(second, qkv[:1], 20, table).isnan().all(), "the first group has written to the same memory"


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("slots", [0, BLOCKS * 16]),
        ("block_ids", [BLOCKS]),
        ("block_ids", [-1]),
        ("sequence_lengths", [17]),
        ("sequence_lengths", [1]),
        ("query_starts", [0, 3]),
        ("block_starts", [0, 2]),
    ],
)
def test_a_bad_batch_raises(cpu, field, values):
    layer = Layer(cpu, SPECS[0], CacheSpec(torch.float16, 16))
    batch = pack_batch([Chunk(0, 0, [0, 0], array("i", [5]), False)], [], 16)
    with pytest.raises(ValueError, match=r"outside|out of range|sequence has"):
        layer.program(
            cpu.from_tensor(*random_sequences(SPECS[0], 2)), *batch._replace(**{field: np.array(values, np.int32)})
        )


@pytest.mark.parametrize("spec", [AttentionSpec(3, 3, 80, 0.2), AttentionSpec(4, 2, 18, 0.4)], ids=str)
@pytest.mark.parametrize("pairs", [0, 9])
@pytest.mark.slow
def test_packed_attention(cpu, spec, pairs):
    for starts in ([0, 7], [0, 1, 17, 17, 600, 664], [0, 16]):
        angles = torch.randn(starts[-1], 2 * pairs)
        [qkv] = random_sequences(spec, starts[-1])
        assert_matches_reference(cpu, lambda ops: ops.packed_attention(spec), qkv, angles, starts, tolerance=5e-5)
