"""Makes layers from a checkpoint's weights. This is all that a model knows of formats and devices."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.conversion import Conversion
from octavo.ops.interface import (
    Activation,
    AttentionSpec,
    CacheSpec,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    Value,
)
from octavo.weights.forms import FloatWeight, Weight
from octavo.weights.rows import row_slices


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    # A layer norm, and not an RMS norm.
    centers: bool = False
    bias: bool = False
    # Added to the stored weight.
    offset: float = 0.0


class LayerBuilder:
    def __init__(self, checkpoint: Checkpoint, conversion: Conversion, ops: Ops, cache: CacheSpec) -> None:
        self.ops = ops
        self.checkpoint = checkpoint
        self.conversion = conversion
        self._cache = cache
        self._transposes = False
        self.attention_layers: list[PagedAttention] = []

    def transposing(self) -> LayerBuilder:
        """The same builder, for linear layers whose floats are stored as [inputs, outputs]."""
        builder = copy.copy(self)
        builder._transposes = True
        return builder

    def has(self, module: str) -> bool:
        return self.checkpoint.has_matrix(module)

    def ignore(self, prefix: str) -> None:
        """The checkpoint may hold tensors under this prefix that nothing reads."""
        self.checkpoint.ignore(prefix)

    def linear(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool, activation: Activation = "identity"
    ) -> Layer:
        """One op over several modules that take the same input. `outputs` gives each one's width."""
        return self.ops.linear(
            [self._projection(module, width, inputs, bias) for module, width in outputs.items()], activation
        )

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, activation: Activation, *, bias: bool
    ) -> Layer:
        """If the two modules are one, it holds the gate's rows and then the others."""
        if gate != up:
            parts = [self._projection(module, outputs, inputs, bias) for module in (gate, up)]
        else:
            weight, biases = self._weight(gate, 2 * outputs, inputs), self._bias(gate, 2 * outputs, bias)
            parts = [
                Projection(self.ops.matrix(weight.select_rows(rows)), None if biases is None else biases[rows])
                for rows in (slice(outputs), slice(outputs, None))
            ]
        return self.ops.gated_linear(parts[0], parts[1], activation)

    def flattened_linear(self, module: str, outputs: int, shape: Sequence[int], *, bias: bool) -> Layer:
        """A convolution whose stride is its kernel, over flattened patches of that shape."""
        weight = FloatWeight(self.checkpoint.tensor(f"{module}.weight", outputs, *shape).flatten(1))
        return self.ops.linear([Projection(self.ops.matrix(weight), self._bias(module, outputs, bias))])

    def router(self, module: str, experts: int, inputs: int) -> Layer:
        """Never quantised while loading: it is tiny, and a small error picks another expert."""
        return self.ops.linear([Projection(self.ops.matrix(self.checkpoint.matrix(module, experts, inputs)))])

    def experts(
        self,
        modules: Sequence[Sequence[str]],
        width: int,
        hidden: int,
        activation: Activation,
        top_count: int,
        normalizes: bool,
    ) -> Callable[[Value, Value], Value]:
        """`modules` names each expert's gate, up and down."""
        experts = [
            (
                self._projection(gate, width, hidden),
                self._projection(up, width, hidden),
                self._projection(down, hidden, width),
            )
            for gate, up, down in modules
        ]
        return self.ops.experts(experts, activation, top_count, normalizes)

    def read_norm(self, module: str, width: int, spec: NormSpec) -> Norm:
        weight = self.checkpoint.tensor(f"{module}.weight", width).float() + spec.offset
        return Norm(weight, spec.epsilon, self._bias(module, width, spec.bias), spec.centers)

    def norm(self, module: str, width: int, spec: NormSpec) -> Layer:
        return self.ops.norm(self.read_norm(module, width, spec))

    def add_norm(self, module: str, width: int, spec: NormSpec) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self.ops.add_norm(self.read_norm(module, width, spec))

    def attention(self, module: str, spec: AttentionSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        cache, (key_scale, value_scale) = self._cache, self.checkpoint.cache_scales(module)
        if cache.dtype.itemsize == 1:
            cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
        self.attention_layers.append(self.ops.paged_attention(spec, cache, head_norms))
        return self.attention_layers[-1]

    def embedding(self, module: str, rows: int, width: int) -> Layer:
        """A small table, such as that of positions, kept as it is stored."""
        return self.ops.embedding(self.ops.matrix(self.checkpoint.matrix(module, rows, width)))

    def embedding_and_head(
        self, embedding: str, head: str, rows: int, width: int, scale: float = 1.0, *, tied: bool
    ) -> tuple[Layer, Layer]:
        """A tied pair shares one matrix, under either name. As in Transformers, two that differ are not tied."""
        modules = [embedding, head]
        if tied:
            modules = list(filter(self.has, modules)) or [embedding]
        weights = [self.checkpoint.matrix(module, rows, width) for module in modules]
        if tied and are_equal(weights[0], weights[-1]):
            del weights[1:]
        matrices = []
        while weights:
            matrices.append(self.ops.matrix(self.conversion.convert(weights.pop(0), is_vocabulary=True)))
        return self.ops.embedding(matrices[0], scale), self.ops.linear([Projection(matrices[-1])])

    def _weight(self, module: str, outputs: int, inputs: int) -> Weight:
        return self.conversion.convert(self.checkpoint.matrix(module, outputs, inputs, transposed=self._transposes))

    def _bias(self, module: str, outputs: int, is_present: bool) -> torch.Tensor | None:
        return self.checkpoint.tensor(f"{module}.bias", outputs) if is_present else None

    def _projection(self, module: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        return Projection(self.ops.matrix(self._weight(module, outputs, inputs)), self._bias(module, outputs, bias))


def are_equal(first: Weight, second: Weight) -> bool:
    pieces = row_slices(*first.shape)
    return first is second or all(torch.equal(first.dequantize(rows), second.dequantize(rows)) for rows in pieces)
