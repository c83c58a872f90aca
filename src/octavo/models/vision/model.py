"""A decoder whose image tokens take their embeddings from a vision tower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from octavo.common.image_input import ImageInput
from octavo.models.builder import LayerBuilder
from octavo.models.decoder import Decoder, DecoderSpec
from octavo.models.interface import LayerCache
from octavo.models.vision.encoder import EncoderSpec
from octavo.ops.interface import AttentionSpec, Batch, Integers, Value


class Tower(Protocol):
    """Encodes an image in pieces that do not depend on each other."""

    def pieces(self, image: ImageInput) -> tuple[int, int]:
        """How many there are, and the tokens of each."""

    def encode(self, image: ImageInput, piece: int) -> torch.Tensor:
        """[the piece's tokens, the decoder's width]"""

    def coordinates(self, image: ImageInput) -> Integers:
        """[image.length, position axes]: where each token of the span lies, from the span's first position."""

    def blank_image(self, token_count: int) -> ImageInput:
        """One whose only piece is as large as a piece can be, within about that many tokens."""


class TowerSpec(Protocol):
    @property
    def encoder(self) -> EncoderSpec: ...

    @property
    def prefixes(self) -> Sequence[str]:
        """Of the names of its weights."""

    def build(self, builder: LayerBuilder) -> Tower: ...


@dataclass(frozen=True)
class VisionModelSpec:
    decoder: DecoderSpec
    tower: TowerSpec
    image_token_id: int
    # The numbers in a token's position: 3 with M-RoPE.
    position_axes: int = 1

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

    def build(self, builder: LayerBuilder) -> VisionModel | Decoder:
        if builder.parallel_rank.is_first_stage:
            return VisionModel(builder, self)
        for prefix in self.tower.prefixes:
            builder.ignore(prefix)
        return self.decoder.build(builder)


class VisionModel:
    def __init__(self, builder: LayerBuilder, spec: VisionModelSpec) -> None:
        self.spec = spec
        self.tower = spec.tower.build(builder)
        self._decoder = Decoder(builder, spec.decoder)
        self._replace_rows = builder.ops.replace_rows

    def forward(self, batch: Batch) -> Value:
        return self._decoder.forward(batch)

    def forward_with_images(self, batch: Batch, image_rows: Value, encodings: Value) -> Value:
        embedded = self._replace_rows(self._decoder.embed(batch), image_rows, encodings)
        return self._decoder.transform(embedded, batch)

    def head(self, hidden: Value) -> Value:
        return self._decoder.head(hidden)
