"""The decoder that the families share, and the description that a family's file gives of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.feed_forward import FeedForward
from octavo.models.names import Names
from octavo.models.rope import Rope
from octavo.models.shards import shard_layers
from octavo.ops.interface import AttentionSpec, Batch, Layer, Value


@dataclass(frozen=True)
class BlockSpec:
    attention: AttentionSpec
    # Blocks that have the same object share its angles.
    rope: Rope
    mlp: FeedForward


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary_size: int
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    ties_embedding: bool
    names: Names = field(default_factory=Names)
    qkv_bias: bool = False
    output_bias: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        return tuple(block.attention for block in self.blocks)

    @property
    def context_length(self) -> int:
        return min(block.rope.context_length for block in self.blocks)

    def with_blocks(self, change: Callable[[int, BlockSpec], BlockSpec]) -> DecoderSpec:
        return replace(self, blocks=tuple(change(index, block) for index, block in enumerate(self.blocks)))

    def build(self, builder: LayerBuilder) -> Decoder:
        return Decoder(builder, self)


class Block:
    def __init__(self, build: LayerBuilder, spec: DecoderSpec, index: int, layer: str, *, is_final: bool) -> None:
        """After a final block's attention, only the output rows go on."""
        own = spec.blocks[index]
        build, later = build.in_layer(index, layer), build.in_layer(index, layer, sees_output_rows=is_final)
        names, width, heads = spec.names, spec.hidden_size, own.attention
        attention = f"{layer}.{names.attention}"

        def then_norm(part: Layer, name: str | None) -> Layer:
            if name is None:
                return part
            norm = build.norm(f"{layer}.{name}", width, spec.norm)
            return lambda x: norm(part(x))

        self.rope = own.rope
        self.qkv = build.qkv([f"{attention}.{name}" for name in names.qkv], heads, width, bias=spec.qkv_bias)
        head_norms = [build.read_norm(f"{attention}.{name}", heads.head_size, spec.norm) for name in names.head_norms]
        self.attention = build.attention(attention, heads, head_norms)
        output = later.attention_output(f"{attention}.{names.output}", heads, width, bias=spec.output_bias)
        self.output = then_norm(output, names.norm_after_attention)
        self.mlp_norm = build.add_norm(f"{layer}.{names.mlp_norm}", width, spec.norm)
        self.mlp = then_norm(own.mlp.build(later, f"{layer}.{names.mlp}", width), names.norm_after_mlp)
        for name in names.ignored_in_layer:
            build.ignore(f"{layer}.{name}")

    def attend(self, x: Value, angles: Value, batch: Batch) -> Value:
        return self.attention(self.qkv(x), angles, batch)  # [tokens, query heads * head size]

    def feed_forward(self, attended: Value, residual: Value) -> tuple[Value, Value]:
        """The rest of the block, in which each token stands alone."""
        x, residual = self.mlp_norm(self.output(attended), residual)
        return self.mlp(x), residual


class Decoder:
    """The whole decoder, or one stage of it. What passes between stages is the residual stream."""

    def __init__(self, build: LayerBuilder, spec: DecoderSpec) -> None:
        names, width, ops, parallel_rank = spec.names, spec.hidden_size, build.ops, build.parallel_rank
        prefix = next((p for p in names.prefixes if build.has(p + names.final_norm)), names.prefixes[0])
        head = next(filter(build.has, names.heads), names.heads[0])
        all_layers = [f"{prefix}{names.layers}.{index}" for index in range(len(spec.blocks))]
        own = shard_layers(len(all_layers), parallel_rank)
        layers, blocks = all_layers[own], spec.blocks[own]
        for name in (*names.ignored, *(f"{layer}." for layer in all_layers if layer not in layers)):
            build.ignore(name)

        self._ops = ops
        self.hidden_size = width
        self.position_axes = 1 + max(spec.blocks[0].rope.axes or [0])
        self._embedding, self._logits = build.embedding_and_head(
            prefix + names.embedding, head, spec.vocabulary_size, width, spec.embedding_scale, tied=spec.ties_embedding
        )
        self._position_embedding = None
        if names.position_embedding is not None:
            self._position_embedding = build.embedding(prefix + names.position_embedding, spec.context_length, width)
        self._cap = None if spec.logit_cap is None else ops.soft_cap(spec.logit_cap)
        ropes = dict.fromkeys(block.rope for block in blocks)
        self._angles = {rope: ops.rotary_angles(rope.frequencies, rope.scale, rope.axes) for rope in ropes}
        layer_builder = build.transposing() if names.transposed else build
        self._blocks = [
            Block(layer_builder, spec, index, layer, is_final=self._logits is not None and layer == layers[-1])
            for index, layer in enumerate(layers, own.start)
        ]
        # Each norm but the first also adds the block before it to the residual.
        first, *later = [*(f"{layer}.{names.attention_norm}" for layer in layers), prefix + names.final_norm]
        self._first_norm = build.norm(first, width, spec.norm)
        *self._norms_after, self._final_norm = [build.add_norm(name, width, spec.norm) for name in later]

    def forward(self, batch: Batch) -> Value:
        return self.transform(self.embed(batch), batch)

    def embed(self, batch: Batch) -> Value:
        assert self._embedding is not None
        x = self._embedding(batch.token_ids)  # [tokens, hidden]
        return x if self._position_embedding is None else self._ops.add(x, self._position_embedding(batch.positions))

    def transform(self, embedded: Value, batch: Batch) -> Value:
        angles = {rope: layer(batch.positions) for rope, layer in self._angles.items()}
        x, residual = self._first_norm(embedded), embedded
        *blocks, last = self._blocks
        for block, norm_after in zip(blocks, self._norms_after, strict=True):
            x, residual = norm_after(*block.feed_forward(block.attend(x, angles[block.rope], batch), residual))
        attended = last.attend(x, angles[last.rope], batch)
        if self._logits is None:
            return self._ops.add(*last.feed_forward(attended, residual))  # [tokens, hidden]
        # The cache is complete, so the other tokens need go no further.
        attended, residual = (self._ops.select_rows(table, batch.output_rows) for table in (attended, residual))
        return self._final_norm(*last.feed_forward(attended, residual))[0]  # [output rows, hidden]

    def head(self, hidden: Value) -> Value:
        assert self._logits is not None
        logits = self._logits(hidden)
        return logits if self._cap is None else self._cap(logits)
