"""Sinks, value norms, images, output rows and windows without a cache, in Triton's kernels and in PyTorch's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from octavo.ops.cuda import torch_attention, triton_attention
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.paged_steps import BLOCK_COUNT, Sequences, on_device

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
each_kernel = pytest.mark.parametrize("kind", [triton_attention.TritonAttention, torch_attention.TorchAttention])


def random_inputs(target, spec, count):
    qkv = torch.randn(count, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size).to(target.dtype)
    turns = torch.randn(count, 3)
    return qkv.to(target.device), torch.cat([turns.cos(), turns.sin()], dim=1).to(target.device)


def head_norms(size):
    return [Norm(torch.rand(size) + 0.5, epsilon) for epsilon in (0.1, 0.2, 0.3)]


class Layers:
    def __init__(self, kind, target, spec, norms=()):
        self.target, self.spec, self.sequences = target, spec, Sequences(16)
        arguments = (
            spec,
            CacheSpec(target.dtype, 16),
            norms,
            torch.randn(spec.query_heads) + 3 if spec.has_sinks else None,
        )
        self.ours, self.reference = kind(target, *arguments), ReferenceOps(target.device).paged_attention(*arguments)
        for layer in (self.ours, self.reference):
            layer.allocate(BLOCK_COUNT)

    def write(self, spans, **lists):
        host = self.sequences.batch(spans)._replace(**{name: np.array(own, np.int32) for name, own in lists.items()})
        batch, (qkv, angles) = (
            on_device(host, self.target.device),
            random_inputs(self.target, self.spec, len(host.slots)),
        )
        return batch, self.ours.write(qkv, angles, batch), self.reference.write(qkv.float(), angles, batch)

    def check(self, spans, **lists):
        batch, queries, wide_queries = self.write(spans, **lists)
        rows, expected = batch.output_rows.long(), self.reference.attend(wide_queries, batch)
        results = [self.ours.attend(queries, batch), self.ours.attend_output_rows(queries[rows], batch)]
        assert {result.dtype for result in results} == {self.target.dtype}
        tolerance = TOLERANCES[self.target.dtype]
        torch.testing.assert_close([x.float() for x in results], [expected, expected[rows]], atol=tolerance, rtol=0)


@each_kernel
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_sinks_value_norms_and_output_rows(target, kind, dtype):
    spec = AttentionSpec(4, 2, 16, 0.3, window=9, has_sinks=True)
    layers = Layers(kind, make_target(dtype), spec, head_norms(16))
    layers.write({0: (0, 20), 1: (0, 3)})
    layers.check({0: (20, 24), 1: (3, 4)}, output_rows=[4, 0, 3])


@each_kernel
def test_a_sink_counts_once_among_split_keys(target, kind):
    layers = Layers(kind, replace(target, multiprocessor_count=2), AttentionSpec(2, 1, 512, 0.04, has_sinks=True))
    layers.write({0: (0, 1)})
    layers.check({0: (1, 3)})
    layers = Layers(kind, replace(target, multiprocessor_count=2), AttentionSpec(2, 1, 16, 0.3, has_sinks=True))
    layers.write({0: (0, 140)})
    layers.check({0: (140, 141)}, output_rows=[0])


@each_kernel
@pytest.mark.parametrize(("window", "sees_whole_images"), [(None, True), (5, True), (None, False)])
def test_an_images_tokens_see_each_other(target, kind, window, sees_whole_images, monkeypatch):
    monkeypatch.setattr(torch_attention, "_SCORES_AT_ONCE", 800)
    layers = Layers(kind, target, AttentionSpec(2, 1, 16, 0.3, window, sees_whole_images=sees_whole_images))
    layers.write({0: (0, 20)})
    # The image crosses a tile of rows.
    layers.check({0: (20, 42)}, visible_ends=[21, 22, *[41] * 19, 42], output_rows=[2, 21])


@pytest.mark.parametrize("make", [triton_attention.triton_packed_attention, torch_attention.torch_packed_attention])
@pytest.mark.parametrize(("window", "norm_count"), [(4, 3), (34, 0), (None, 2)])
def test_packed_attention_with_windows_and_head_norms(target, make, window, norm_count, monkeypatch):
    monkeypatch.setattr(torch_attention, "_WINDOWED_QUERIES_AT_ONCE", 7)
    spec, norms = AttentionSpec(1, 1, 16, 0.3, window), head_norms(16)[:norm_count]
    inputs = *random_inputs(target, spec, 60), torch.tensor([0, 10, 20, 60], dtype=torch.int32, device=target.device)
    expected = ReferenceOps(target.device).packed_attention(spec, norms)(*inputs)
    torch.testing.assert_close(make(target, spec, norms)(*inputs), expected, atol=1e-5, rtol=0)
