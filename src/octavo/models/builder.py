"""Makes layers from a checkpoint's weights. This is all that a model knows of formats, devices and ranks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.conversion import Conversion
from octavo.config.rank import ParallelRank
from octavo.models.adapters import AdaptedLayer, AdapterBank
from octavo.models.shards import cut, length, shard_heads
from octavo.ops.collectives import TensorGroup
from octavo.ops.interface import (
    Activation,
    AttentionSpec,
    CacheSpec,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RoutedExperts,
    StateLayer,
    Updates,
    Value,
)
from octavo.weights.codes import UNIT
from octavo.weights.forms import FloatWeight, Weight
from octavo.weights.rows import row_slices
from octavo.weights.sharding import cut_unit, select_columns

_ALL = slice(None)


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    # A layer norm, and not an RMS norm.
    centers: bool = False
    bias: bool = False
    # Added to the stored weight.
    offset: float = 0.0


class LayerBuilder:
    """In a tensor group, a rank has a shard of the heads, of each MLP's width and of the vocabulary.

    The layer that reads a shard sums the ranks' results, so that every rank continues from the same values.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        conversion: Conversion,
        ops: Ops,
        cache: CacheSpec,
        parallel_rank: ParallelRank,
        group: TensorGroup | None,
        cache_groups: Sequence[int],
        max_drafts: int = 0,
    ) -> None:
        """`cache_groups` has the cache group of each attention layer, in the order in which they are built."""
        self.ops = ops
        self.checkpoint = checkpoint
        self.conversion = conversion
        self.parallel_rank = parallel_rank
        self._group = group
        self._cache = cache
        self._cache_groups = cache_groups
        self._transposes = False
        self._bank: AdapterBank | None = None
        self._adapted: AdaptedLayer | None = None
        # The most draft tokens in a chunk, for which a state layer needs room.
        self._max_drafts = max_drafts
        self.attention_layers: list[PagedAttention] = []
        self.state_layers: list[StateLayer] = []

    def enable_adapters(self, slot_count: int, max_rank: int) -> AdapterBank:
        """Comes before the model is built."""
        self._bank = AdapterBank(self.ops, slot_count, max_rank, self.conversion.dtype)
        return self._bank

    def in_layer(self, index: int, path: str, *, sees_output_rows: bool = False) -> LayerBuilder:
        """The same builder, for the parts of a decoder's layer. Only their projections take adapters."""
        return self._adapting(None if self._bank is None else AdaptedLayer(self._bank, index, path, sees_output_rows))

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

    def linear(self, module: str, outputs: int, inputs: int, *, bias: bool) -> Layer:
        """Every rank has all of it."""
        return self.ops.linear([self._projection(module, outputs, inputs, bias)])

    def flattened_linear(self, module: str, outputs: int, shape: Sequence[int], *, bias: bool) -> Layer:
        """A convolution whose stride is its kernel, over flattened patches of that shape."""
        weight = FloatWeight(self.checkpoint.tensor(f"{module}.weight", outputs, *shape).flatten(1))
        return self.ops.linear([Projection(self.ops.matrix(weight), self._bias(module, outputs, bias))])

    def qkv(self, modules: Sequence[str], spec: AttentionSpec, inputs: int, *, bias: bool) -> Layer:
        """There are three modules, or one that holds the rows of all three."""
        shard = shard_heads(spec, self.parallel_rank)
        queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = [(queries, shard.queries), (keys, shard.keys), (keys, shard.keys)]
        return self.ops.linear(self._column_parallel(modules, parts, inputs, bias))

    def queries(self, module: str, spec: AttentionSpec, inputs: int, *, bias: bool) -> Layer:
        rows = shard_heads(spec, self.parallel_rank).queries
        return self.ops.linear([self._projection(module, spec.query_heads * spec.head_size, inputs, bias, rows)])

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None) -> Callable[[Value, Value], Value]:
        return self.ops.rotate_queries(shard_heads(spec, self.parallel_rank).spec, norm)

    def attention(self, module: str, spec: AttentionSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        cache = replace(self._cache, group=self._cache_groups[len(self.attention_layers)])
        key_scale, value_scale = self.checkpoint.cache_scales(module)
        if cache.dtype.itemsize == 1:
            cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
        self.attention_layers.append(
            self.ops.paged_attention(shard_heads(spec, self.parallel_rank).spec, cache, head_norms)
        )
        return self.attention_layers[-1]

    def packed_attention(self, spec: AttentionSpec) -> Callable[[Value, Value, Value], Value]:
        return self.ops.packed_attention(shard_heads(spec, self.parallel_rank).spec)

    def attention_output(self, module: str, spec: AttentionSpec, outputs: int, *, bias: bool) -> Layer:
        inputs, shard = spec.query_heads * spec.head_size, shard_heads(spec, self.parallel_rank).queries
        return self._summed(self.ops.linear([self._row_parallel(module, outputs, inputs, bias, shard)]))

    def mlp(
        self, inner: Sequence[str], outer: str, sizes: tuple[int, int, int], activation: Activation, *, bias: bool
    ) -> Layer:
        """`inner` names one projection, or the gate and up ones. `sizes` are the inputs, the width and the outputs."""
        shard = self._shard_width(outer, *sizes[1:])
        *first, last = self._mlp_projections(inner, outer, sizes, bias, shard)
        widen = (
            self.ops.gated_linear(first[0], first[1], activation) if first[1:] else self.ops.linear(first, activation)
        )
        narrow = self.ops.linear([last])
        return self._summed(lambda x: narrow(widen(x)))

    def router_logits(self, module: str, experts: int, inputs: int) -> Layer:
        """Never quantised while loading: it is tiny, and a small error picks another expert."""
        return self.ops.linear([Projection(self.ops.matrix(self.checkpoint.matrix(module, experts, inputs)))])

    def experts(
        self, modules: Sequence[Sequence[str]], width: int, hidden: int, activation: Activation
    ) -> RoutedExperts:
        """`modules` names each expert's gate, up and down."""
        shard, sizes = self._shard_width(modules[0][2], width, hidden), (hidden, width, hidden)
        plain = self._adapting(None)
        parts = [plain._mlp_projections(inner, outer, sizes, False, shard) for *inner, outer in modules]
        experts = [(gate, up, down) for gate, up, down in parts]
        return self._summed(self.ops.experts(experts, activation))

    def read_norm(self, module: str, width: int, spec: NormSpec) -> Norm:
        weight = self.checkpoint.tensor(f"{module}.weight", width).float() + spec.offset
        return Norm(weight, spec.epsilon, self._bias(module, width, spec.bias), spec.centers)

    def norm(self, module: str, width: int, spec: NormSpec) -> Layer:
        return self.ops.norm(self.read_norm(module, width, spec))

    def add_norm(self, module: str, width: int, spec: NormSpec) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self.ops.add_norm(self.read_norm(module, width, spec))

    def embedding(self, module: str, rows: int, width: int) -> Layer:
        """A small table, such as that of positions, kept as it is stored."""
        return self.ops.embedding(self.ops.matrix(self.checkpoint.matrix(module, rows, width)))

    def embedding_and_head(
        self, embedding: str, head: str, rows: int, width: int, scale: float = 1.0, *, tied: bool
    ) -> tuple[Layer | None, Layer | None]:
        """Only the first stage has the one, and only the last the other.

        A tied pair uses one matrix, under either name. As in Transformers, two that differ are not tied.
        """
        parallel_rank, modules = self.parallel_rank, [embedding, head]
        if tied:
            modules = list(filter(self.has, modules)) or [embedding]
        if parallel_rank.stage_count > 1:
            for module in modules:
                self.ignore(f"{module}.")
            modules = modules[:1] * parallel_rank.is_first_stage + modules[-1:] * parallel_rank.is_last_stage
        shards = cut(rows, parallel_rank.tensor_size, UNIT)
        own = shards[parallel_rank.tensor_rank]
        weights = [self.checkpoint.matrix(module, rows, width, rows=own) for module in modules]
        if tied and weights and are_equal(weights[0], weights[-1]):
            del weights[1:]
        matrices = []
        while weights:
            matrices.append(self.ops.matrix(self.conversion.convert(weights.pop(0), is_vocabulary=True)))

        look_up = logits = None
        if parallel_rank.is_first_stage:
            look_up = self._summed(self.ops.embedding(matrices[0], scale, own.start if self._group else None))
        if parallel_rank.is_last_stage:
            logits = self.ops.linear([Projection(matrices[-1])])
            if self._group is not None:
                logits = _then(logits, self.ops.join_columns(self._group, list(map(length, shards))))
        return look_up, logits

    def _adapting(self, layer: AdaptedLayer | None) -> LayerBuilder:
        builder = copy.copy(self)
        builder._adapted = layer
        return builder

    def _updates(self, module: str, shape: tuple[int, int], rows: slice, columns: slice) -> Updates | None:
        return None if self._adapted is None else self._adapted.updates(module, shape, rows, columns)

    def _summed(self, layer: Callable[..., Value]) -> Callable[..., Value]:
        return layer if self._group is None else _then(layer, self.ops.sum_over(self._group))

    def _shard_width(self, outer: str, width: int, outputs: int) -> slice:
        if self._group is None:
            return slice(0, width)
        sample = self._weight(outer, outputs, width, slice(0, min(outputs, 8)))
        return cut(width, self.parallel_rank.tensor_size, cut_unit(sample))[self.parallel_rank.tensor_rank]

    def _mlp_projections(
        self, inner: Sequence[str], outer: str, sizes: tuple[int, int, int], bias: bool, shard: slice
    ) -> list[Projection]:
        inputs, width, outputs = sizes
        first = self._column_parallel(list(dict.fromkeys(inner)), [(width, shard)] * len(inner), inputs, bias)
        return [*first, self._row_parallel(outer, outputs, width, bias, shard)]

    def _column_parallel(
        self, modules: Sequence[str], parts: Sequence[tuple[int, slice]], inputs: int, bias: bool
    ) -> list[Projection]:
        """A part is a count of outputs, and this rank's shard of them. Each has a module, or all lie in one."""
        if len(modules) == len(parts):
            pairs = zip(modules, parts, strict=True)
            return [self._projection(module, outputs, inputs, bias, shard) for module, (outputs, shard) in pairs]
        projections, start, total = [], 0, sum(outputs for outputs, _ in parts)
        for outputs, shard in parts:
            rows = slice(start + shard.start, start + shard.stop)
            projections.append(self._projection(modules[0], total, inputs, bias, rows))
            start += outputs
        return projections

    def _row_parallel(self, module: str, outputs: int, inputs: int, bias: bool, columns: slice) -> Projection:
        """Takes this rank's shard of the inputs. The sum over the ranks must hold the bias once."""
        if length(columns) == inputs:
            weight = self._weight(module, outputs, inputs, _ALL)
        elif self.conversion.asked_scheme:
            # A scale may depend on a whole row, and must not depend on the split.
            weight = select_columns(self._weight(module, outputs, inputs, _ALL), columns)
        else:
            weight = self._weight(module, outputs, inputs, _ALL, columns)
        biases, updates = self._bias(module, outputs, bias), self._updates(module, (outputs, inputs), _ALL, columns)
        return Projection(self.ops.matrix(weight), None if self.parallel_rank.tensor_rank else biases, updates)

    def _projection(self, module: str, outputs: int, inputs: int, bias: bool, rows: slice = _ALL) -> Projection:
        matrix, biases = self.ops.matrix(self._weight(module, outputs, inputs, rows)), self._bias(module, outputs, bias)
        updates = self._updates(module, (outputs, inputs), rows, _ALL)
        return Projection(matrix, None if biases is None else biases[rows], updates)

    def _weight(self, module: str, outputs: int, inputs: int, rows: slice, columns: slice = _ALL) -> Weight:
        stored = self.checkpoint.matrix(
            module, outputs, inputs, transposed=self._transposes, rows=rows, columns=columns
        )
        return self.conversion.convert(stored)

    def _bias(self, module: str, outputs: int, is_present: bool) -> torch.Tensor | None:
        return self.checkpoint.tensor(f"{module}.bias", outputs) if is_present else None


def _then(first: Callable[..., Value], second: Layer) -> Callable[..., Value]:
    return lambda *inputs: second(first(*inputs))


def are_equal(first: Weight, second: Weight) -> bool:
    pieces = row_slices(*first.shape)
    return first is second or all(torch.equal(first.dequantize(rows), second.dequantize(rows)) for rows in pieces)
