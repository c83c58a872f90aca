"""Makes layers from a checkpoint's weights. This is all that a model knows of formats and devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.conversion import Conversion
from octavo.ops.interface import (
    Activation,
    AttentionSpec,
    CacheSpec,
    Layer,
    Ops,
    PagedAttention,
    Projection,
    Value,
)
from octavo.weights.forms import Weight
from octavo.weights.rows import row_slices


class LayerBuilder:
    def __init__(self, checkpoint: Checkpoint, conversion: Conversion, ops: Ops, cache: CacheSpec) -> None:
        self.ops = ops
        self._checkpoint = checkpoint
        self._conversion = conversion
        self._cache = cache
        self.attention_layers: list[PagedAttention] = []

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool) -> Layer:
        """One op over several modules that take the same input. `outputs` gives each one's width."""
        return self.ops.linear([self._projection(module, width, inputs, bias) for module, width in outputs.items()])

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, activation: Activation, *, bias: bool
    ) -> Layer:
        parts = [self._projection(module, outputs, inputs, bias) for module in (gate, up)]
        return self.ops.gated_linear(parts[0], parts[1], activation)

    def norm(self, module: str, width: int, epsilon: float) -> Layer:
        return self.ops.norm(self._checkpoint.tensor(f"{module}.weight", width), epsilon)

    def add_norm(self, module: str, width: int, epsilon: float) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self.ops.add_norm(self._checkpoint.tensor(f"{module}.weight", width), epsilon)

    def attention(self, module: str, spec: AttentionSpec) -> PagedAttention:
        cache, (key_scale, value_scale) = self._cache, self._checkpoint.cache_scales(module)
        if cache.dtype.itemsize == 1:
            cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
        self.attention_layers.append(self.ops.paged_attention(spec, cache))
        return self.attention_layers[-1]

    def embedding_and_head(
        self, embedding: str, head: str, rows: int, width: int, *, tied: bool
    ) -> tuple[Layer, Layer]:
        """A tied pair shares one matrix, under either name. As in Transformers, two that differ are not tied."""
        modules = [embedding, head]
        if tied:
            modules = [module for module in modules if self._checkpoint.has_matrix(module)] or [embedding]
        weights = [self._checkpoint.matrix(module, rows, width) for module in modules]
        if tied and _are_equal(weights[0], weights[-1]):
            del weights[1:]
        matrices = []
        while weights:
            matrices.append(self.ops.matrix(self._conversion.convert(weights.pop(0), is_vocabulary=True)))
        return self.ops.embedding(matrices[0]), self.ops.linear([Projection(matrices[-1])])

    def _projection(self, module: str, outputs: int, inputs: int, bias: bool) -> Projection:
        matrix = self.ops.matrix(self._conversion.convert(self._checkpoint.matrix(module, outputs, inputs)))
        return Projection(matrix, self._checkpoint.tensor(f"{module}.bias", outputs) if bias else None)


def _are_equal(first: Weight, second: Weight) -> bool:
    pieces = row_slices(*first.shape)
    return first is second or all(torch.equal(first.dequantize(rows), second.dequantize(rows)) for rows in pieces)
