"""SigLIP on each square tile, and the connectors that make tokens of its patches: Idefics3's and Gemma 3's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.feed_forward import PlainMlp
from octavo.models.vision.encoder import (
    BlockNames,
    Encoder,
    EncoderSpec,
    Slices,
    average_rows,
    build_block,
    read_heads,
)
from octavo.models.vision.model import Tower
from octavo.ops.interface import Integers, Layer, Projection, Value
from octavo.weights.forms import FloatWeight

_BLOCK_NAMES = BlockNames(
    "layer_norm1", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.out_proj", "layer_norm2"
)


class Connector(Protocol):
    @property
    def prefixes(self) -> tuple[str, ...]: ...

    def build(self, builder: LayerBuilder, spec: SiglipTowerSpec) -> Layer:
        """patches, with those of each token together -> tokens"""


@dataclass(frozen=True)
class ShuffleConnector:
    """Puts a token's patches side by side, and projects them."""

    output_width: int
    prefixes: tuple[str, ...] = ("model.connector.",)

    def build(self, builder: LayerBuilder, spec: SiglipTowerSpec) -> Layer:
        module, merged = f"{self.prefixes[0]}modality_projection.proj", spec.merge_size**2
        join = builder.ops.join_rows(merged)
        project = builder.linear(module, self.output_width, spec.encoder.width * merged, bias=False)
        return lambda x: project(join(x))


@dataclass(frozen=True)
class AveragingConnector:
    """Averages a token's patches, and then normalises and projects them."""

    output_width: int
    prefixes: tuple[str, ...] = ("multi_modal_projector.", "model.multi_modal_projector.")

    def build(self, builder: LayerBuilder, spec: SiglipTowerSpec) -> Layer:
        ops, width = builder.ops, spec.encoder.width
        name = next((own for own in self.prefixes if builder.has(f"{own}mm_soft_emb_norm")), self.prefixes[0])
        norm = builder.norm(f"{name}mm_soft_emb_norm", width, NormSpec(spec.encoder.norm.epsilon, offset=1.0))
        stored = builder.checkpoint.tensor(f"{name}mm_input_projection_weight", width, self.output_width)
        project = ops.linear([Projection(ops.matrix(FloatWeight(stored.T.contiguous())))])
        return lambda x: project(norm(ops.from_tensor(average_rows(ops.to_tensor(x), spec.merge_size**2))))


@dataclass(frozen=True)
class SiglipTowerSpec:
    encoder: EncoderSpec
    # Channels, rows and columns.
    patch_shape: tuple[int, int, int]
    # The side of the square of learnt positions.
    position_side: int
    connector: Connector
    # Of SigLIP's own weights.
    own_prefixes: tuple[str, ...]
    # A square of patches with this side becomes one token.
    merge_size: int = 1
    # Whether a patch finds its learnt position by the fraction of the tile at which it lies.
    buckets_positions: bool = False

    @property
    def prefixes(self) -> tuple[str, ...]:
        return self.own_prefixes + self.connector.prefixes

    def build(self, builder: LayerBuilder) -> SiglipTower:
        return SiglipTower(builder, self)


def describe_siglip(vision: ConfigReader, connector: Connector, prefixes: tuple[str, ...]) -> SiglipTowerSpec:
    """`vision` has the family's defaults for the width, the heads and the size of a patch."""
    vision.require("is_causal", False, "in a vision tower")
    width, patch = vision.size("hidden_size"), vision.size("patch_size")
    encoder = EncoderSpec(
        width=width,
        depth=vision.size("num_hidden_layers", 12),
        attention=read_heads(vision, "num_attention_heads", 0, width),
        norm=NormSpec(vision.number("layer_norm_eps", 1e-6), centers=True, bias=True),
        mlp=PlainMlp(vision.size("intermediate_size", 3072), vision.activation("hidden_act", "gelu_pytorch_tanh")),
    )
    patch_shape = (vision.size("num_channels", 3), patch, patch)
    return SiglipTowerSpec(encoder, patch_shape, vision.size("image_size", 224) // patch, connector, prefixes)


class SiglipTower(Tower):
    def __init__(self, builder: LayerBuilder, spec: SiglipTowerSpec) -> None:
        self._spec, self._ops, encoder = spec, builder.ops, spec.encoder
        name = next((own for own in spec.own_prefixes if builder.has(f"{own}post_layernorm")), spec.own_prefixes[0])
        # It pools a whole image for classifying it.
        builder.ignore(f"{name}head.")
        width = encoder.width
        self._embed = builder.flattened_linear(f"{name}embeddings.patch_embedding", width, spec.patch_shape, bias=True)
        self._positions = builder.embedding(f"{name}embeddings.position_embedding", spec.position_side**2, width)
        layers = [f"{name}encoder.layers.{index}" for index in range(encoder.depth)]
        blocks = [build_block(builder, encoder, layer, _BLOCK_NAMES) for layer in layers]
        self._encoder = Encoder(builder, encoder, blocks, builder.ops.rotary_angles(torch.empty(0), 1.0))
        self._final_norm = builder.norm(f"{name}post_layernorm", width, encoder.norm)
        self._connect = spec.connector.build(builder, spec)

    def blank_image(self, token_count: int) -> ImageInput:
        side = self._spec.position_side
        patches = np.zeros((side**2, math.prod(self._spec.patch_shape)), np.float32)
        return ImageInput(b"", 0, side**2 // self._spec.merge_size**2, patches, (1, side, side))

    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        ops, (tiles, rows, columns), merge = self._ops, image.grid, self._spec.merge_size
        positions = self._nearest_positions(rows)[:, None] * self._spec.position_side + self._nearest_positions(columns)
        positions = positions.ravel()
        patches = torch.from_numpy(image.patches.reshape(tiles, rows * columns, -1)[piece])

        def embed(own: slice) -> Value:
            learnt = self._positions(ops.from_indices(positions[own]))
            return ops.add(self._embed(ops.from_tensor(patches[own])), learnt)

        def connect(x: Value, own: slice) -> torch.Tensor:
            # Each token's patches are brought together.
            order = np.arange(own.stop - own.start, dtype=np.int32).reshape(-1, merge, columns // merge, merge)
            gathered = ops.select_rows(self._final_norm(x), ops.from_indices(order.swapaxes(1, 2).ravel()))
            return ops.to_tensor(self._connect(gathered))

        borders = np.arange(0, rows * columns + 1, merge * columns, dtype=np.int32)
        return self._encoder.run(embed, positions, borders, [(self._spec.encoder.depth - 1, connect)], slice_work)

    def _nearest_positions(self, count: int) -> Integers:
        """In float32 as Idefics3 has it, since the rounding decides for a patch that lies on a boundary."""
        if not self._spec.buckets_positions:
            return np.arange(count, dtype=np.int32)
        step = 1 / self._spec.position_side
        fractions = torch.arange(count, dtype=torch.float32) * (1 / torch.tensor(count, dtype=torch.float32))
        return torch.bucketize(fractions, torch.arange(step, 1.0, step), right=True, out_int32=True).numpy()
