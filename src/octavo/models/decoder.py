"""The decoder that the families share, and the description that a family's file gives of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from octavo.config.rank import parallel_ranks
from octavo.errors import ConfigurationError
from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.experts import ExpertsBesideMlp
from octavo.models.feed_forward import FeedForward
from octavo.models.interface import LayerCache
from octavo.models.layer_inputs import LayerInputs
from octavo.models.mixer import BuildContext, ForwardContext, Mixer, MixerSpec
from octavo.models.names import Names
from octavo.models.shards import shard_layers
from octavo.models.vocabulary import embedding_and_head
from octavo.ops.interface import AttentionSpec, Batch, Layer, Value


@dataclass(frozen=True)
class BlockSpec:
    mixer: MixerSpec
    mlp: FeedForward
    beside_mlp: ExpertsBesideMlp | None = None


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary_size: int
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    ties_embedding: bool
    names: Names = field(default_factory=Names)
    embedding_scale: float = 1.0
    # Multiplies what each mixer and feed-forward network adds to the residual stream.
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None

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

    @property
    def vocabulary_values(self) -> int:
        """In the matrices that have a row for each token."""
        inputs = self.layer_inputs
        per_layer = 0 if inputs is None else inputs.vocabulary_size * inputs.width * len(self.blocks)
        return self.vocabulary_size * self.hidden_size * (1 if self.ties_embedding else 2) + per_layer

    def with_blocks(self, change: Callable[[int, BlockSpec], BlockSpec]) -> DecoderSpec:
        return replace(self, blocks=tuple(change(index, block) for index, block in enumerate(self.blocks)))

    def check_stages(self, stage_count: int) -> None:
        """Only the residual stream passes between pipeline stages."""
        if stage_count > 1 and self.layer_inputs is not None:
            raise ConfigurationError(
                "A model with per-layer embeddings (hidden_size_per_layer_input) cannot be split into a pipeline. "
                "Drop --pipeline-parallel-size; --tensor-parallel-size works."
            )
        for parallel_rank in parallel_ranks(1, stage_count):
            own = shard_layers(len(self.blocks), parallel_rank)
            for layer, block in enumerate(self.blocks[own], own.start):
                if (source := block.mixer.kv_source_layer) is not None and source < own.start:
                    raise ConfigurationError(
                        f"Layer {layer} reads the KV cache of layer {source}, which would be in another pipeline "
                        "stage. Lower --pipeline-parallel-size, or cut before that layer with VLLM_PP_LAYER_PARTITION."
                    )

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
        last_full: int,
    ) -> None:
        """Only the output rows go on after the tokens are mixed in the layer `last_full`."""
        own, names, width, ops = spec.blocks[index], spec.names, spec.hidden_size, build.ops
        later = build.in_layer(index, layer, sees_output_rows=index >= last_full)
        build = build.in_layer(index, layer, sees_output_rows=index > last_full)

        def finishing(norm: str | None) -> list[Layer]:
            steps = [] if norm is None else [build.norm(f"{layer}.{norm}", width, spec.norm)]
            return steps if spec.residual_scale == 1 else [*steps, ops.scale(spec.residual_scale)]

        self._add = ops.add
        self.mixer = own.mixer.build(BuildContext(build, later, layer, width, spec.norm, earlier))
        self._after_mixer = [self.mixer.project, *finishing(names.norm_after_mixer)]
        self._mlp_norm = build.add_norm(f"{layer}.{names.mlp_norm}", width, spec.norm)
        self._mlp = own.mlp.build(later, f"{layer}.{names.mlp}", width)
        self._beside_mlp = None if own.beside_mlp is None else own.beside_mlp.build(later, layer, width, spec.norm)
        self._after_mlp = finishing(names.norm_after_mlp)
        inputs = spec.layer_inputs
        self._read_input = None if inputs is None else inputs.build_reader(later, index, layer, width, spec.norm)
        self._scale = None
        if names.layer_scalar is not None:
            self._scale = ops.scale(float(build.checkpoint.tensor(f"{layer}.{names.layer_scalar}", 1)))
        for name in names.ignored_in_layer:
            build.ignore(f"{layer}.{name}")

    def feed_forward(self, mixed: Value, residual: Value, layer_inputs: Value | None) -> tuple[Value, Value]:
        """The rest of the block, which treats each token by itself. The residual stream is the sum of the results."""
        x, residual = self._mlp_norm(_through(self._after_mixer, mixed), residual)
        x = self._mlp(x)
        x = _through(self._after_mlp, x if self._beside_mlp is None else self._beside_mlp(x, residual))
        if self._read_input is not None:
            residual = self._add(x, residual)
            x = self._read_input(residual, layer_inputs)
        return (x, residual) if self._scale is None else (self._scale(x), self._scale(residual))


class Decoder:
    """The whole decoder, or one stage of it. What passes between stages is the residual stream."""

    def __init__(self, build: LayerBuilder, spec: DecoderSpec) -> None:
        names, width, ops, parallel_rank = spec.names, spec.hidden_size, build.ops, build.parallel_rank
        spec.check_stages(parallel_rank.stage_count)
        prefix, head = names.locate(build.has)
        all_layers = [f"{prefix}{names.layers}.{index}" for index in range(len(spec.blocks))]
        own = shard_layers(len(all_layers), parallel_rank)
        layers = all_layers[own]
        for name in (*names.ignored, *(f"{layer}." for layer in all_layers if layer not in layers)):
            build.ignore(name)

        self._ops = ops
        self.hidden_size = width
        self.position_axes = max(block.mixer.position_axes for block in spec.blocks)
        embedding, rows = prefix + names.embedding, spec.vocabulary_size
        self._embedding, self._logits = embedding_and_head(
            build, embedding, head, rows, width, spec.embedding_scale, tied=spec.ties_embedding
        )
        self._position_embedding = None
        if names.position_embedding is not None:
            self._position_embedding = build.embedding(prefix + names.position_embedding, spec.context_length, width)
        self._layer_inputs = None
        if spec.layer_inputs is not None:
            self._layer_inputs = spec.layer_inputs.build(build, prefix, len(all_layers), width, spec.norm)
        self._after_logits = [] if spec.logit_scale == 1 else [ops.scale(spec.logit_scale)]
        self._after_logits += [] if spec.logit_cap is None else [ops.soft_cap(spec.logit_cap)]

        # Once this layer has mixed the tokens, the caches are complete, and only the output rows need go further.
        self._last_full = len(all_layers)
        if parallel_rank.is_last_stage:
            self._last_full = max(i for i, block in enumerate(spec.blocks) if block.mixer.kv_source_layer is None)
        has_later = self._last_full < own.stop - 1
        self._select_positions = ops.select_positions(self.position_axes) if has_later else None
        layer_builder = build.transposing() if names.transposed else build
        self._blocks: dict[int, Block] = {}
        mixers: dict[int, Mixer] = {}
        for index, layer in enumerate(layers, own.start):
            self._blocks[index] = Block(layer_builder, spec, index, layer, mixers, self._last_full)
            mixers[index] = self._blocks[index].mixer
        # Each norm but the first also adds the block before it to the residual.
        first, *later = [*(f"{layer}.{names.mixer_norm}" for layer in layers), prefix + names.final_norm]
        self._first_norm = build.norm(first, width, spec.norm)
        self._norms_after = [build.add_norm(name, width, spec.norm) for name in later]

    def forward(self, batch: Batch, embedding_updates: Value | None = None) -> Value:
        return self.transform(self.embed(batch, embedding_updates), batch)

    def embed(self, batch: Batch, updates: Value | None = None) -> Value:
        """`updates` is what adapters add to each token's embedding."""
        assert self._embedding is not None
        x = self._embedding(batch.token_ids)  # [tokens, hidden]
        x = x if updates is None else self._ops.add(x, updates)
        return x if self._position_embedding is None else self._ops.add(x, self._position_embedding(batch.positions))

    def transform(
        self, embedded: Value, batch: Batch, after_layer: Callable[[int, Value], Value] | None = None
    ) -> Value:
        """`after_layer` may change the residual stream after each layer, by its index, while it has every row."""
        ops, context = self._ops, ForwardContext(batch)
        inputs = None if self._layer_inputs is None else self._layer_inputs(batch.token_ids, embedded)
        x, residual, last = self._first_norm(embedded), embedded, max(self._blocks)
        for (index, block), norm_after in zip(self._blocks.items(), self._norms_after, strict=True):
            mixed = block.mixer.mix(x, context)
            if index == self._last_full:
                mixed, residual = (ops.select_rows(table, batch.output_rows) for table in (mixed, residual))
                inputs = None if inputs is None else ops.select_rows(inputs, batch.output_rows)
                if self._select_positions is not None:
                    context = ForwardContext(batch, self._select_positions(batch.positions, batch.output_rows))
            x, residual = block.feed_forward(mixed, residual, inputs)
            if after_layer is not None and index < self._last_full:
                residual = after_layer(index, residual)
            if index == last and self._logits is None:
                return ops.add(x, residual)  # [tokens, hidden]
            x, residual = norm_after(x, residual)
        return x  # [output rows, hidden]

    def head(self, hidden: Value) -> Value:
        assert self._logits is not None
        return _through(self._after_logits, self._logits(hidden))


def _through(layers: Sequence[Layer], x: Value) -> Value:
    for layer in layers:
        x = layer(x)
    return x
