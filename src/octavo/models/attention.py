"""Attention as a mixer, over its own KV cache or over that of an earlier layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from octavo.errors import ConfigurationError
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.mixer import BuildContext, ForwardContext
from octavo.models.rope import Rope
from octavo.ops.interface import AttentionSpec, Batch, PagedAttention, Value


@dataclass(frozen=True)
class Attention:
    heads: AttentionSpec
    # Layers that have the same object share its angles.
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    # The earlier layer whose keys and values this one reads. It then has none of its own.
    kv_source_layer: int | None = None

    # The module's name in a block, and the names within the module.
    module: str = "self_attn"
    # A single name for queries, keys and values means one fused matrix.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    # Empty, or the norm of each query head and that of each key head.
    head_norms: tuple[str, ...] = ()
    output: str = "o_proj"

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

    def adaptable_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        heads = self.heads
        queries, keys = heads.query_heads * heads.head_size, heads.kv_heads * heads.head_size
        parts = list(zip(self.qkv * (3 // len(self.qkv)), (queries, keys, keys), strict=True))
        # A fused module is named for several parts, and has the outputs of them all.
        widths: Counter[str] = Counter()
        for name, width in parts if self.kv_cache else parts[:1]:
            widths[name] += width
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
        inputs = [f"{module}.{name}" for name in spec.qkv]
        norm_names = spec.head_norms if spec.kv_cache else spec.head_norms[:1]
        norms = [builder.read_norm(f"{module}.{name}", heads.head_size, context.norm) for name in norm_names]

        self.spec = spec
        self._angles = builder.ops.rotary_angles(rope.frequencies, rope.scale, rope.axes)
        if spec.kv_source_layer is None:
            qkv = builder.qkv(inputs, heads, width, bias=spec.qkv_bias)
            self.cache = cache = builder.attention(module, heads, norms)
            self._queries = lambda x, angles, batch: cache.write(qkv(x), angles, batch)
        else:
            self.cache = _source_mixer(spec, spec.kv_source_layer, context).cache
            queries = builder.queries(inputs[0], heads, width, bias=spec.qkv_bias)
            rotate = builder.rotate_queries(heads, norms[0] if norms else None)
            self._queries = lambda x, angles, batch: rotate(queries(x), angles)
        self._output = context.output_builder.attention_output(
            f"{module}.{spec.output}", heads, width, bias=spec.output_bias
        )

    def mix(self, x: Value, context: ForwardContext) -> Value:
        batch = context.batch
        angles = context.compute_once(self.spec.rope, lambda: self._angles(batch.positions))
        return self.cache.attend(self._queries(x, angles, batch), batch)  # [tokens, query heads * head size]

    def project(self, mixed: Value) -> Value:
        return self._output(mixed)


def with_attention(spec: DecoderSpec, change: Callable[[int, Attention], Attention]) -> DecoderSpec:
    """Applies `change` to each layer that is attention, and leaves the other mixers as they are."""

    def change_block(layer: int, block: BlockSpec) -> BlockSpec:
        return replace(block, mixer=change(layer, block.mixer)) if isinstance(block.mixer, Attention) else block

    return spec.with_blocks(change_block)


def _source_mixer(spec: Attention, layer: int, context: BuildContext) -> AttentionMixer:
    source = context.earlier.get(layer)
    if source is None:
        raise ConfigurationError(
            f"{context.path} reads the KV cache of layer {layer}, which is not an earlier layer of its pipeline "
            "stage. Lower --pipeline-parallel-size."
        )
    if not isinstance(source, AttentionMixer) or source.spec.heads != spec.heads:
        raise ConfigurationError(
            f"{context.path} reads the KV cache of layer {layer}, which is not attention with the same heads, scale "
            "and window. Check the model's config."
        )
    return source
