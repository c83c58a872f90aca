"""The decoder that the families share, and the description that a family's file gives of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.feed_forward import FeedForward
from octavo.models.interface import LayerCache
from octavo.models.mixer import BuildContext, ForwardContext, Mixer, MixerSpec
from octavo.models.names import Names
from octavo.models.shards import shard_layers
from octavo.ops.interface import AttentionSpec, Batch, Layer, Value


@dataclass(frozen=True)
class BlockSpec:
    mixer: MixerSpec
    mlp: FeedForward


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary_size: int
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    ties_embedding: bool
    names: Names = field(default_factory=Names)
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """The layers that write a KV cache."""
        return tuple(filter(None, (block.mixer.kv_cache for block in self.blocks)))

    @property
    def layer_caches(self) -> tuple[LayerCache, ...]:
        return tuple(LayerCache(block.mixer.kv_cache, block.mixer.states) for block in self.blocks)

    @property
    def context_length(self) -> int:
        return min(filter(None, (block.mixer.context_length for block in self.blocks)))

    def with_blocks(self, change: Callable[[int, BlockSpec], BlockSpec]) -> DecoderSpec:
        return replace(self, blocks=tuple(change(index, block) for index, block in enumerate(self.blocks)))

    def build(self, builder: LayerBuilder) -> Decoder:
        return Decoder(builder, self)


class Block:
    """A mixer and a feed-forward network, with their norms. The norm before the mixer belongs to the decoder."""

    def __init__(
        self,
        build: LayerBuilder,
        spec: DecoderSpec,
        index: int,
        layer: str,
        earlier: Mapping[int, Mixer],
        *,
        is_final: bool,
    ) -> None:
        """In the final block, only the output rows go on after the tokens are mixed."""
        own, names, width = spec.blocks[index], spec.names, spec.hidden_size
        build, later = build.in_layer(index, layer), build.in_layer(index, layer, sees_output_rows=is_final)

        def then_norm(part: Layer, name: str | None) -> Layer:
            if name is None:
                return part
            norm = build.norm(f"{layer}.{name}", width, spec.norm)
            return lambda x: norm(part(x))

        self.mixer = own.mixer.build(BuildContext(build, later, layer, width, spec.norm, earlier))
        self._project = then_norm(self.mixer.project, names.norm_after_mixer)
        self._mlp_norm = build.add_norm(f"{layer}.{names.mlp_norm}", width, spec.norm)
        self._mlp = then_norm(own.mlp.build(later, f"{layer}.{names.mlp}", width), names.norm_after_mlp)
        for name in names.ignored_in_layer:
            build.ignore(f"{layer}.{name}")

    def feed_forward(self, mixed: Value, residual: Value) -> tuple[Value, Value]:
        """The rest of the block, which treats each token by itself."""
        x, residual = self._mlp_norm(self._project(mixed), residual)
        return self._mlp(x), residual


class Decoder:
    """The whole decoder, or one stage of it. What passes between stages is the residual stream."""

    def __init__(self, build: LayerBuilder, spec: DecoderSpec) -> None:
        names, width, ops, parallel_rank = spec.names, spec.hidden_size, build.ops, build.parallel_rank
        prefix = next((p for p in names.prefixes if build.has(p + names.final_norm)), names.prefixes[0])
        head = next(filter(build.has, names.heads), names.heads[0])
        all_layers = [f"{prefix}{names.layers}.{index}" for index in range(len(spec.blocks))]
        own = shard_layers(len(all_layers), parallel_rank)
        layers = all_layers[own]
        for name in (*names.ignored, *(f"{layer}." for layer in all_layers if layer not in layers)):
            build.ignore(name)

        self._ops = ops
        self.hidden_size = width
        self.position_axes = max(block.mixer.position_axes for block in spec.blocks)
        self._embedding, self._logits = build.embedding_and_head(
            prefix + names.embedding, head, spec.vocabulary_size, width, spec.embedding_scale, tied=spec.ties_embedding
        )
        self._position_embedding = None
        if names.position_embedding is not None:
            self._position_embedding = build.embedding(prefix + names.position_embedding, spec.context_length, width)
        self._cap = None if spec.logit_cap is None else ops.soft_cap(spec.logit_cap)
        layer_builder = build.transposing() if names.transposed else build
        self._blocks: list[Block] = []
        mixers: dict[int, Mixer] = {}
        for index, layer in enumerate(layers, own.start):
            is_final = self._logits is not None and layer == layers[-1]
            self._blocks.append(Block(layer_builder, spec, index, layer, mixers, is_final=is_final))
            mixers[index] = self._blocks[-1].mixer
        # Each norm but the first also adds the block before it to the residual.
        first, *later = [*(f"{layer}.{names.mixer_norm}" for layer in layers), prefix + names.final_norm]
        self._first_norm = build.norm(first, width, spec.norm)
        *self._norms_after, self._final_norm = [build.add_norm(name, width, spec.norm) for name in later]

    def forward(self, batch: Batch) -> Value:
        return self.transform(self.embed(batch), batch)

    def embed(self, batch: Batch) -> Value:
        assert self._embedding is not None
        x = self._embedding(batch.token_ids)  # [tokens, hidden]
        return x if self._position_embedding is None else self._ops.add(x, self._position_embedding(batch.positions))

    def transform(self, embedded: Value, batch: Batch) -> Value:
        context = ForwardContext(batch)
        x, residual = self._first_norm(embedded), embedded
        *blocks, last = self._blocks
        for block, norm_after in zip(blocks, self._norms_after, strict=True):
            x, residual = norm_after(*block.feed_forward(block.mixer.mix(x, context), residual))
        mixed = last.mixer.mix(x, context)
        if self._logits is None:
            return self._ops.add(*last.feed_forward(mixed, residual))  # [tokens, hidden]
        # The cache is complete, so the other tokens need go no further.
        mixed, residual = (self._ops.select_rows(table, batch.output_rows) for table in (mixed, residual))
        return self._final_norm(*last.feed_forward(mixed, residual))[0]  # [output rows, hidden]

    def head(self, hidden: Value) -> Value:
        assert self._logits is not None
        logits = self._logits(hidden)
        return logits if self._cap is None else self._cap(logits)
