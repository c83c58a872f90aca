"""Makes layers from a checkpoint's weights. This is all that a model knows of formats, devices and ranks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.conversion import Conversion
from octavo.config.rank import ParallelRank
from octavo.models.adapters import AdaptedLayer, AdapterBank
from octavo.models.projections import ProjectionReader
from octavo.models.shards import shard_heads
from octavo.ops.collectives import TensorGroup
from octavo.ops.interface import (
    Activation,
    AttentionSpec,
    CacheSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    StateLayer,
    Value,
)
from octavo.weights.forms import FloatWeight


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
        self.group = group
        self.projections = ProjectionReader(checkpoint, conversion, ops, parallel_rank)
        self._cache = cache
        self._cache_groups = cache_groups
        self.adapters: AdapterBank | None = None
        # The most draft tokens in a chunk, for which a state layer needs room.
        self._max_drafts = max_drafts
        self.attention_layers: list[PagedAttention] = []
        self.state_layers: list[StateLayer] = []

    def enable_adapters(self, slot_count: int, max_rank: int) -> AdapterBank:
        """Comes before the model is built."""
        self.adapters = AdapterBank(self.ops, slot_count, max_rank, self.conversion.dtype)
        return self.adapters

    def in_layer(self, index: int, path: str, *, sees_output_rows: bool = False) -> LayerBuilder:
        """The same builder, for the parts of a decoder's layer. Only their projections take adapters."""
        adapted = None if self.adapters is None else AdaptedLayer(self.adapters, index, path, sees_output_rows)
        return self._reading(replace(self.projections, adapted=adapted))

    def transposing(self) -> LayerBuilder:
        """The same builder, for linear layers whose floats are stored as [inputs, outputs]."""
        return self._reading(replace(self.projections, transposes=True))

    def has(self, module: str) -> bool:
        return self.checkpoint.has_matrix(module)

    def ignore(self, prefix: str) -> None:
        """The checkpoint may hold tensors under this prefix that nothing reads."""
        self.checkpoint.ignore(prefix)

    def linear(self, module: str, outputs: int, inputs: int, *, bias: bool) -> Layer:
        """Every rank has all of it."""
        return self.ops.linear([self.projections.rows(module, outputs, inputs, bias)])

    def flattened_linear(self, module: str, outputs: int, shape: Sequence[int], *, bias: bool) -> Layer:
        """A convolution whose stride is its kernel, over flattened patches of that shape."""
        weight = FloatWeight(self.checkpoint.tensor(f"{module}.weight", outputs, *shape).flatten(1))
        return self.ops.linear([Projection(self.ops.matrix(weight), self.projections.bias(module, outputs, bias))])

    def qkv(self, modules: Sequence[str], spec: AttentionSpec, inputs: int, *, bias: bool) -> Layer:
        """There are three modules, or one that holds the rows of all three."""
        shard = shard_heads(spec, self.parallel_rank)
        queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = [(queries, shard.queries), (keys, shard.keys), (keys, shard.keys)]
        return self.ops.linear(self.projections.parts(modules, parts, inputs, bias))

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None) -> Callable[[Value, Value], Value]:
        return self.ops.rotate_queries(shard_heads(spec, self.parallel_rank).spec, norm)

    def attention(self, module: str, spec: AttentionSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        cache = replace(self._cache, group=self._cache_groups[len(self.attention_layers)])
        key_scale, value_scale = self.checkpoint.cache_scales(module)
        if cache.dtype.itemsize == 1:
            cache = replace(cache, key_scale=key_scale, value_scale=value_scale)
        shard, sinks = shard_heads(spec, self.parallel_rank), None
        if spec.has_sinks:
            sinks = self.checkpoint.tensor(f"{module}.sinks", spec.query_heads)[shard.query_heads].float()
        self.attention_layers.append(self.ops.paged_attention(shard.spec, cache, head_norms, sinks))
        return self.attention_layers[-1]

    def convolution(self, spec: ConvolutionSpec, weight: Tensor, bias: Tensor | None = None) -> StateLayer:
        """Of this rank's channels."""
        self.state_layers.append(self.ops.convolution(spec, weight, bias, self._max_drafts))
        return self.state_layers[-1]

    def delta_rule(self, spec: DeltaRuleSpec, decay_rates: Tensor, step_bias: Tensor) -> StateLayer:
        """Of this rank's heads."""
        self.state_layers.append(self.ops.delta_rule(spec, decay_rates, step_bias, self._max_drafts))
        return self.state_layers[-1]

    def packed_attention(self, spec: AttentionSpec) -> Callable[[Value, Value, Value], Value]:
        return self.ops.packed_attention(shard_heads(spec, self.parallel_rank).spec)

    def attention_output(self, module: str, spec: AttentionSpec, outputs: int, *, bias: bool) -> Layer:
        inputs, shard = spec.query_heads * spec.head_size, shard_heads(spec, self.parallel_rank).queries
        return self.summed(self.ops.linear([self.projections.columns(module, outputs, inputs, bias, shard)]))

    def mlp(
        self, inner: Sequence[str], outer: str, sizes: tuple[int, int, int], activation: Activation, *, bias: bool
    ) -> Layer:
        """`inner` names one projection, or the gate and up ones. `sizes` are the inputs, the width and the outputs."""
        return self.summed(self.mlp_shard(inner, outer, sizes, activation, bias=bias))

    def mlp_shard(
        self, inner: Sequence[str], outer: str, sizes: tuple[int, int, int], activation: Activation, *, bias: bool
    ) -> Layer:
        """This rank's term of the sum that `mlp` gives."""
        shard = self.projections.shard_width(outer, *sizes[1:])
        *first, last = self.projections.mlp(inner, outer, sizes, bias, shard)
        widen = (
            self.ops.gated_linear(first[0], first[1], activation) if first[1:] else self.ops.linear(first, activation)
        )
        narrow = self.ops.linear([last])
        return lambda x: narrow(widen(x))

    def read_norm(self, module: str, width: int, spec: NormSpec) -> Norm:
        weight = self.checkpoint.tensor(f"{module}.weight", width).float() + spec.offset
        return Norm(weight, spec.epsilon, self.projections.bias(module, width, spec.bias), spec.centers)

    def norm(self, module: str, width: int, spec: NormSpec) -> Layer:
        return self.ops.norm(self.read_norm(module, width, spec))

    def add_norm(self, module: str, width: int, spec: NormSpec) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self.ops.add_norm(self.read_norm(module, width, spec))

    def embedding(self, module: str, rows: int, width: int) -> Layer:
        """A small table, such as that of positions, kept as it is stored."""
        return self.ops.embedding(self.ops.matrix(self.checkpoint.matrix(module, rows, width)))

    def summed(self, layer: Callable[..., Value]) -> Callable[..., Value]:
        """The sum of the layer's results over the ranks."""
        if self.group is None:
            return layer
        total = self.ops.sum_over(self.group)
        return lambda *inputs: total(layer(*inputs))

    def _reading(self, projections: ProjectionReader) -> LayerBuilder:
        builder = copy.copy(self)
        builder.projections = projections
        return builder
