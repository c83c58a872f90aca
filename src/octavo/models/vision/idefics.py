"""The tower of Idefics3 and SmolVLM: SigLIP on each square tile, then a pixel shuffle and a projection."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.models.builder import LayerBuilder
from octavo.models.vision.encoder import BlockNames, Encoder, EncoderSpec
from octavo.ops.interface import Integers, Value

BLOCK_NAMES = BlockNames(
    "layer_norm1", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.out_proj", "layer_norm2"
)


@dataclass(frozen=True)
class IdeficsTowerSpec:
    encoder: EncoderSpec
    # Channels, rows and columns.
    patch_shape: tuple[int, int, int]
    # The side of the square of learnt positions.
    position_side: int
    # A square of patches with this side becomes one token.
    merge_size: int
    output_width: int
    prefixes: tuple[str, ...] = ("model.vision_model.", "model.connector.")

    def build(self, builder: LayerBuilder) -> IdeficsTower:
        return IdeficsTower(builder, self)


class IdeficsTower:
    def __init__(self, builder: LayerBuilder, spec: IdeficsTowerSpec) -> None:
        self._spec, self._ops = spec, builder.ops
        name, width, merged = "model.vision_model", spec.encoder.width, spec.merge_size**2
        self._embed = builder.flattened_linear(f"{name}.embeddings.patch_embedding", width, spec.patch_shape, bias=True)
        self._position_embedding = builder.embedding(
            f"{name}.embeddings.position_embedding", spec.position_side**2, width
        )
        self._no_angles = self._ops.rotary_angles(torch.empty(0), 1.0)
        self._encoder = Encoder(builder, spec.encoder, f"{name}.encoder.layers", f"{name}.post_layernorm")
        self._join = self._ops.join_rows(merged)
        projection = "model.connector.modality_projection.proj"
        self._project = builder.linear(projection, spec.output_width, width * merged, bias=False)
        self._program = self._ops.program(self._forward, 4)

    def pieces(self, image: ImageInput) -> tuple[int, int]:
        tiles, rows, columns = image.grid
        return tiles, rows * columns // self._spec.merge_size**2

    def coordinates(self, image: ImageInput) -> Integers:
        return np.arange(image.length, dtype=np.int32)[:, None]

    def blank_image(self, token_count: int) -> ImageInput:
        side = self._spec.position_side
        patches = np.zeros((side**2, math.prod(self._spec.patch_shape)), np.float32)
        return ImageInput(b"", 0, side**2 // self._spec.merge_size**2, patches, (1, side, side))

    def encode(self, image: ImageInput, piece: int) -> torch.Tensor:
        (tiles, rows, columns), merge = image.grid, self._spec.merge_size
        positions = self._nearest_positions(rows)[:, None] * self._spec.position_side + self._nearest_positions(columns)
        # The pixel shuffle: each token's patches are brought together.
        order = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2)
        lists = [values.astype(np.int32).ravel() for values in (positions, np.array([0, rows * columns]), order)]
        patches = torch.from_numpy(image.patches.reshape(tiles, rows * columns, -1)[piece])
        return self._ops.to_tensor(self._program(self._ops.from_tensor(patches), *lists))

    def _nearest_positions(self, count: int) -> Integers:
        """In float32 as Transformers has it, since the rounding decides for a patch that lies on a boundary."""
        step = 1 / self._spec.position_side
        fractions = torch.arange(count, dtype=torch.float32) * (1 / torch.tensor(count, dtype=torch.float32))
        return torch.bucketize(fractions, torch.arange(step, 1.0, step), right=True, out_int32=True).numpy()

    def _forward(self, patches: Value, positions: Value, whole: Value, order: Value) -> Value:
        embedded = self._ops.add(self._embed(patches), self._position_embedding(positions))
        x = self._encoder(embedded, self._no_angles(positions), [whole] * self._spec.encoder.depth)
        return self._project(self._join(self._ops.select_rows(x, order)))
