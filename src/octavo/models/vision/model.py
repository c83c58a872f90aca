"""A decoder whose image tokens take their embeddings from a vision tower."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from octavo.checkpoints.damage import HubError
from octavo.common.image_input import ImageInput
from octavo.common.logs import logger
from octavo.errors import CheckpointError, GenerationError
from octavo.models.attention import with_attention
from octavo.models.builder import LayerBuilder
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import Decoder, DecoderSpec
from octavo.models.interface import LayerCache
from octavo.models.vision.encoder import EncoderSpec, Slices
from octavo.ops.interface import AttentionSpec, Batch, Integers, Value


class Tower(ABC):
    """Encodes an image in pieces that do not depend on each other. There are `image.grid[0]`, all of one size."""

    # The pixels that a token stands for, where a piece grows with its image.
    token_pixels: int | None = None

    @abstractmethod
    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        """Gives [the piece's tokens, the decoder's width * (1 + deep features)], in slices of about that work."""

    @abstractmethod
    def blank_image(self, token_count: int) -> ImageInput:
        """One whose only piece is as large as a piece can be, within about that many tokens."""

    def coordinates(self, image: ImageInput) -> Integers:
        """[image.length, position axes]: where each token of the span lies, from the span's first position."""
        return np.arange(image.length, dtype=np.int32)[:, None]


class TowerSpec(Protocol):
    @property
    def encoder(self) -> EncoderSpec | None:
        """None for a tower with no attention."""

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Of the names of its weights."""

    def build(self, builder: LayerBuilder) -> Tower: ...


@dataclass(frozen=True)
class VisionModelSpec:
    decoder: DecoderSpec
    tower: TowerSpec
    # That of the config. The tokenizer must agree.
    image_token_id: int
    # How many of the decoder's first layers are followed by features that are added to the images' rows.
    deep_feature_count: int = 0
    # What the decoder looks up for an image's tokens. It matters to embeddings for each layer.
    pad_token_id: int = 0
    # The longest image, in a model where an image's tokens see each other. It must be read in one step.
    whole_image_tokens: int = 0
    # Many use such a model for text alone, so it starts whatever is wrong with its tower or its processor.
    is_tower_optional: bool = False

    @property
    def vocabulary_size(self) -> int:
        return self.decoder.vocabulary_size

    @property
    def context_length(self) -> int:
        return self.decoder.context_length

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """Only the decoder's layers have a cache."""
        return self.decoder.attention

    @property
    def layer_caches(self) -> Sequence[LayerCache]:
        return self.decoder.layer_caches

    def without_tower(self) -> DecoderSpec:
        names = self.decoder.names
        return replace(self.decoder, names=replace(names, ignored=names.ignored + self.tower.prefixes))

    def build(self, builder: LayerBuilder) -> VisionModel | Decoder:
        is_first = builder.parallel_rank.is_first_stage
        return VisionModel(builder, self) if is_first else self.without_tower().build(builder)


def join_tower(decoder: DecoderSpec, tower: TowerSpec, image_token_id: int) -> VisionModelSpec:
    """For a decoder that also runs by itself, and then leaves the tower's weights unread."""
    ignored = tuple(prefix for prefix in decoder.names.ignored if not prefix.startswith(tower.prefixes))
    decoder = replace(decoder, names=replace(decoder.names, ignored=ignored))
    return VisionModelSpec(decoder, tower, image_token_id, is_tower_optional=True)


def seeing_whole_images(
    spec: VisionModelSpec, most_tokens: int, in_layer: Callable[[AttentionSpec], bool]
) -> VisionModelSpec:
    decoder = with_attention(
        spec.decoder, lambda layer, own: replace(own, heads=replace(own.heads, sees_whole_images=in_layer(own.heads)))
    )
    return replace(spec, decoder=decoder, whole_image_tokens=most_tokens)


def text_config(config: ConfigReader) -> ConfigReader:
    """The decoder's keys are at the top in GGUF and up to Transformers 4.51, and in `text_config` after that."""
    return config.section("text_config") if "text_config" in config else config


class VisionModel:
    def __init__(self, builder: LayerBuilder, spec: VisionModelSpec) -> None:
        self.spec = spec
        self.tower = _build_tower(builder, spec)
        self.decoder = Decoder(builder, spec.decoder)
        self.position_axes = self.decoder.position_axes
        self._ops = builder.ops

    def forward(self, batch: Batch, embedding_updates: Value | None = None) -> Value:
        return self.decoder.forward(batch, embedding_updates)

    def forward_with_images(
        self,
        batch: Batch,
        image_rows: Value,
        encodings: Value,
        *deep_features: Value,
        embedding_updates: Value | None = None,
    ) -> Value:
        ops = self._ops

        def add_features(layer: int, residual: Value) -> Value:
            if layer >= len(deep_features):
                return residual
            sums = ops.add(ops.select_rows(residual, image_rows), deep_features[layer])
            return ops.replace_rows(residual, image_rows, sums)

        embedded = ops.replace_rows(self.decoder.embed(batch, embedding_updates), image_rows, encodings)
        return self.decoder.transform(embedded, batch, add_features)

    def head(self, hidden: Value) -> Value:
        return self.decoder.head(hidden)


class _UnreadTower(Tower):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        raise GenerationError(f"the vision tower was not loaded. {self._reason}")

    def blank_image(self, token_count: int) -> ImageInput:
        return ImageInput(b"", 0, 0, np.empty((0, 0), np.float32), (0, 0, 0))


def _build_tower(builder: LayerBuilder, spec: VisionModelSpec) -> Tower:
    try:
        return spec.tower.build(builder)
    except CheckpointError as error:
        # A download may fail on one rank alone.
        if not spec.is_tower_optional or isinstance(error, HubError):
            raise CheckpointError(f"{error} To run on text alone, pass --language-model-only.") from None
        logger.warning("requests with images will fail, since the vision tower cannot be loaded: %s", error)
        for prefix in spec.tower.prefixes:
            builder.ignore(prefix)
        return _UnreadTower(str(error))
