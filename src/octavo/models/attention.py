"""Attention as a mixer, over its own KV cache or over that of an earlier layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from octavo.errors import ConfigurationError
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.mixer import BuildContext, ForwardContext
from octavo.models.rope import Rope
from octavo.models.shards import shard_heads
from octavo.ops.interface import AttentionSpec, Batch, Layer, Norm, PagedAttention, Projection, Value


@dataclass(frozen=True)
class Attention:
    heads: AttentionSpec
    # Layers that have the same object share its angles.
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    # The earlier layer whose keys and values this one reads. It then has none of its own.
    kv_source_layer: int | None = None
    # Whether each head's queries are followed, in their matrix, by a sigmoid gate for each of the head's outputs.
    has_gates_in_queries: bool = False
    # Whether each value head is normalised, with no weight. It needs `head_norms`.
    normalizes_values: bool = False
    # The strength and the period of a scale on the queries that grows with the position.
    position_scaling: tuple[float, int] | None = None

    # The module's name in a block, and the names within the module.
    module: str = "self_attn"
    # A single name for queries, keys and values means one fused matrix. Keys and values may also be one module.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    # Empty, or the norm of each query head and that of each key head.
    head_norms: tuple[str, ...] = ()
    output: str = "o_proj"
    # Empty, or the names that a module with one sigmoid gate for each head may have. Adapters have the last.
    head_gates: tuple[str, ...] = ()

    @property
    def kv_cache(self) -> AttentionSpec | None:
        return self.heads if self.kv_source_layer is None else None

    @property
    def states(self) -> tuple[()]:
        return ()

    @property
    def context_length(self) -> int:
        return self.rope.context_length

    @property
    def position_axes(self) -> int:
        return 1 + max(self.rope.axes or [0])

    @property
    def unused_modules(self) -> list[str]:
        """Some checkpoints keep the modules for keys and values in a layer that reads another's."""
        return [] if self.kv_cache else [f"{self.module}.{name}" for name in (*self.qkv[1:], *self.head_norms[1:])]

    def adaptable_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        heads = self.heads
        queries, keys = heads.query_heads * heads.head_size, heads.kv_heads * heads.head_size
        query_rows = queries * (1 + self.has_gates_in_queries)
        if len(self.qkv) == 1:
            widths = {self.qkv[0]: query_rows + 2 * keys}
        else:
            widths = {self.qkv[0]: query_rows} | dict.fromkeys(self.qkv[1:] if self.kv_cache else (), keys)
        widths |= dict.fromkeys(self.head_gates[-1:], heads.query_heads)
        shapes = {self.output: (hidden_size, queries)} | {name: (width, hidden_size) for name, width in widths.items()}
        return {f"{self.module}.{name}": shape for name, shape in shapes.items()}

    def build(self, context: BuildContext) -> AttentionMixer:
        return AttentionMixer(self, context)


class AttentionMixer:
    cache: PagedAttention
    # x, angles, batch -> the rotated queries. A layer with its own cache also writes its keys and values.
    _queries: Callable[[Value, Value, Batch], Value]

    def __init__(self, spec: Attention, context: BuildContext) -> None:
        builder, heads, width, rope = context.builder, spec.heads, context.hidden_size, spec.rope
        module = f"{context.path}.{spec.module}"
        norm_names = spec.head_norms if spec.kv_cache else spec.head_norms[:1]
        norms = [builder.read_norm(f"{module}.{name}", heads.head_size, context.norm) for name in norm_names]
        if spec.normalizes_values:
            norms.append(Norm(torch.ones(heads.head_size), context.norm.epsilon))
        for name in spec.unused_modules:
            builder.ignore(f"{context.path}.{name}.")

        self.spec, ops = spec, builder.ops
        self._angles = ops.rotary_angles(rope.frequencies, rope.scale, rope.axes)
        inputs, gates = _read_inputs(spec, module, context)
        if spec.kv_source_layer is None:
            self.cache = cache = builder.attention(module, heads, norms)
            self._queries = lambda x, angles, batch: cache.write(inputs(x), angles, batch)
        else:
            self.cache = _source_mixer(spec, spec.kv_source_layer, context).cache
            # A quantiser gives every layer scales for a cache, even one that has none.
            builder.checkpoint.cache_scales(module)
            rotate = builder.rotate_queries(heads, norms[0] if norms else None)
            self._queries = lambda x, angles, batch: rotate(inputs(x), angles)
        self._gates = None if gates is None else (ops.linear([gates]), ops.multiply("sigmoid"))
        self._scaling = spec.position_scaling and (ops.position_scales(*spec.position_scaling), ops.multiply())
        self._output = context.output_builder.attention_output(
            f"{module}.{spec.output}", heads, width, bias=spec.output_bias
        )

    def write(self, x: Value, context: ForwardContext) -> Value:
        """The first half of `mix`, which fills the cache and gives the queries."""
        angles = context.compute_once(self.spec.rope, lambda: self._angles(context.positions))
        return self._queries(x, angles, context.batch)

    def mix(self, x: Value, context: ForwardContext) -> Value:
        queries = self.write(x, context)
        if self._scaling is not None:
            scales, scale = self._scaling
            key = self.spec.position_scaling
            queries = scale(context.compute_once(key, lambda: scales(context.positions)), queries)
        attend = self.cache.attend if context.has_every_row else self.cache.attend_output_rows
        mixed = attend(queries, context.batch)  # [rows, query heads * head size]
        if self._gates is None:
            return mixed
        gates, apply_gates = self._gates
        return apply_gates(gates(x), mixed)

    def project(self, mixed: Value) -> Value:
        return self._output(mixed)


def with_attention(spec: DecoderSpec, change: Callable[[int, Attention], Attention]) -> DecoderSpec:
    """Applies `change` to each layer that is attention, and leaves the other mixers as they are."""

    def change_block(layer: int, block: BlockSpec) -> BlockSpec:
        return replace(block, mixer=change(layer, block.mixer)) if isinstance(block.mixer, Attention) else block

    return spec.with_blocks(change_block)


def _read_inputs(spec: Attention, module: str, context: BuildContext) -> tuple[Layer, Projection | None]:
    """The layer that gives the queries, and any keys and values after them. Then the gates, if there are any."""
    builder, heads, width, bias = context.builder, spec.heads, context.hidden_size, spec.qkv_bias
    read, shard = builder.projections, shard_heads(heads, builder.parallel_rank)
    names, gates = [f"{module}.{name}" for name in spec.qkv], None
    if candidates := [f"{module}.{name}" for name in spec.head_gates]:
        name = next(filter(builder.has, candidates), candidates[0])
        gates = read.unquantized().rows(name, heads.query_heads, width, False, shard.query_heads)
    if len(names) == 1:
        return builder.qkv(names, heads, width, bias=bias), gates

    count = heads.query_heads * heads.head_size
    if spec.has_gates_in_queries:
        rows = np.arange(2 * count, dtype=np.int32).reshape(-1, 2, heads.head_size)[shard.query_heads]
        queries, gates = (read.rows(names[0], 2 * count, width, bias, rows[:, half].flatten()) for half in (0, 1))
    else:
        queries = read.rows(names[0], count, width, bias, shard.queries)
    others = names[1:] if spec.kv_cache else []
    count = heads.kv_heads * heads.head_size
    by_name = {name: read.rows(name, count, width, bias, shard.keys) for name in dict.fromkeys(others)}
    return builder.ops.linear([queries, *(by_name[name] for name in others)]), gates


def _source_mixer(spec: Attention, layer: int, context: BuildContext) -> AttentionMixer:
    source = context.earlier.get(layer)
    if not isinstance(source, AttentionMixer) or source.spec.heads != spec.heads:
        raise ConfigurationError(
            f"{context.path} reads the KV cache of layer {layer}, which is not an earlier layer of attention with the "
            "same heads, scale and window. Check the model's config."
        )
    return source
