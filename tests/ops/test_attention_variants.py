"""Sinks, value norms, sight within an image, attention for some rows, and windows in packed attention."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from octavo.executor.batch import pack_batch
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import Chunk
from tests.support.ops import run

SPEC = AttentionSpec(4, 2, 18, 0.3, sees_whole_images=True, has_sinks=True)
BLOCKS_EACH = 20


def random_qkv(spec, length):
    return torch.randn(length, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size)


def random_norms(spec):
    return [Norm(torch.randn(spec.head_size), 0.01) for _ in range(3)]


def by_transformers(spec, qkv, norms, sinks, visible):
    parts = qkv.unflatten(1, (-1, spec.head_size)).split([spec.query_heads, spec.kv_heads, spec.kv_heads], dim=1)
    heads = [
        functional.rms_norm(part, [spec.head_size], norm.weight, norm.epsilon).transpose(0, 1)[None]
        for part, norm in zip(parts, norms, strict=True)
    ]
    module = SimpleNamespace(num_key_value_groups=spec.query_heads // spec.kv_heads, sinks=sinks, training=False)
    return eager_attention_forward(module, *heads, torch.where(visible, 0, -torch.inf), spec.scale)[0][0].flatten(1)


def visible_ends(length, *images):
    ends = torch.arange(length) + 1
    for start, end in images:
        ends[start:end] = end
    return ends


class Layer:
    """A step gives attention for all its tokens, and for the output rows alone."""

    def __init__(self, ops, spec, norms=(), sinks=None):
        self.ops = ops
        attention = ops.paged_attention(spec, CacheSpec(torch.float32, 16), norms, sinks)
        attention.allocate(3 * BLOCKS_EACH)
        angles = ops.rotary_angles(torch.empty(0), 1.0)

        def forward(batch, qkv):
            queries = attention.write(qkv, angles(batch.positions), batch)
            chosen = ops.select_rows(queries, batch.output_rows)
            return attention.attend_output_rows(chosen, batch), attention.attend(queries, batch)

        self.program = ops.program(lambda qkv, *batch: forward(Batch(*batch), qkv), 1 + len(Batch._fields))

    def step(self, sequences, spans, rows=(), ends=()):
        if isinstance(self.ops, CpuOps):
            self.ops.context.poison()
            self.program.tape.poison()
        tables = [array("i", range(i * BLOCKS_EACH, (i + 1) * BLOCKS_EACH)) for i in range(len(spans))]
        chunks = [Chunk(i, start, [0] * (end - start), tables[i], False) for i, (start, end) in enumerate(spans)]
        batch = pack_batch(chunks, rows, 16)._replace(visible_ends=np.asarray(ends, np.int32))
        qkv = torch.cat([sequence[slice(*span)] for sequence, span in zip(sequences, spans, strict=True)])
        chosen, whole = map(self.ops.to_tensor, self.program(self.ops.from_tensor(qkv), *batch))
        return whole, chosen


@pytest.mark.parametrize("spec", [SPEC, replace(SPEC, window=9), replace(SPEC, head_size=512, scale=0.05)], ids=str)
def test_sinks_value_norms_and_images_match_transformers(cpu, spec):
    qkv, norms, sinks = random_qkv(spec, 290), random_norms(spec), torch.tensor([-200, 0.5, 4, 200])
    ends, positions = visible_ends(290, (3, 20), (20, 24), (240, 270)), torch.arange(290)
    visible = (positions < ends[:, None]) & (positions[:, None] - positions < (spec.window or 290))
    expected = by_transformers(spec, qkv, norms, sinks, visible)
    for ops in (ReferenceOps(), cpu):
        whole, _ = Layer(ops, spec, norms, sinks).step([qkv], [(0, 290)], ends=ends)
        torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)

    layer = Layer(cpu, spec, norms, sinks)
    pieces = [layer.step([qkv], [span], ends=ends[slice(*span)])[0] for span in [(0, 20), (20, 240), (240, 289)]]
    assert torch.equal(torch.cat([*pieces, layer.step([qkv], [(289, 290)])[0]]), whole)


def test_only_a_layer_that_sees_whole_images_reads_visible_ends(cpu):
    spec = AttentionSpec(2, 1, 16, 0.3)
    qkv = random_qkv(spec, 8)
    for ops in (cpu, ReferenceOps()):
        layer = Layer(ops, spec)
        assert torch.equal(layer.step([qkv], [(0, 8)], ends=[8] * 8)[0], layer.step([qkv], [(0, 8)])[0])


@pytest.mark.parametrize("window", [None, 5])
def test_output_rows_have_the_bits_of_all_rows(cpu, window):
    spec, sinks = replace(SPEC, window=window), torch.randn(4)
    sequences, spans = [random_qkv(spec, length) for length in (300, 2, 40)], [(10, 300), (1, 2), (7, 40)]
    ends = torch.cat([visible_ends(300, (250, 260))[10:], torch.tensor([2]), visible_ends(40)[7:]])
    for ops, tolerance in ((cpu, 0), (ReferenceOps(), 1e-6)):
        layer = Layer(ops, spec, sinks=sinks)
        layer.step(sequences, [(0, start) for start, _ in spans])
        for rows in ([], [289, 290, 323], [323, 0, 289, 241, 0, 291], torch.randperm(324)[:100].tolist()):
            whole, chosen = layer.step(sequences, spans, rows, ends)
            torch.testing.assert_close(chosen, whole[rows], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("ends", "words"),
    [([1, 2], "each token"), ([1, 2, 4], "outside"), ([1, 1, 3], "outside"), ([3, 2, 3], "less far")],
)
def test_bad_visible_ends_raise(cpu, ends, words):
    with pytest.raises(ValueError, match=words):
        Layer(cpu, SPEC, sinks=torch.zeros(4)).step([random_qkv(SPEC, 3)], [(0, 3)], ends=ends)


@pytest.mark.parametrize("sinks", [None, torch.zeros(3)], ids=["none", "too few"])
def test_missing_sinks_raise(cpu, sinks):
    with pytest.raises(ValueError, match="sink"):
        Layer(cpu, SPEC, sinks=sinks)


@pytest.mark.parametrize("window", [None, 1, 30])
def test_packed_attention_with_head_norms_and_a_window_on_both_sides(cpu, window):
    spec, starts = AttentionSpec(4, 2, 18, 0.3, window), [0, 7, 7, 300]
    qkv, norms, positions = random_qkv(spec, 300), random_norms(spec), torch.arange(300)
    visible = ((positions[:, None] - positions).abs() < (window or 300)) & ((positions[:, None] < 7) == (positions < 7))
    expected = by_transformers(spec, qkv, norms, torch.full([4], -torch.inf), visible)

    def build(ops):
        return ops.packed_attention(spec, norms)

    for ops in (cpu, ReferenceOps()):
        torch.testing.assert_close(run(ops, build, qkv, torch.empty(300, 0), starts), expected, atol=1e-5, rtol=0)
        assert run(ops, build, qkv[:0], torch.empty(0, 0), [0]).shape == (0, 72)
