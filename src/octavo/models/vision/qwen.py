"""The towers of the Qwen families, which take a whole image at any resolution."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.models.builder import LayerBuilder
from octavo.models.vision.encoder import BlockNames, Encoder, EncoderSpec, Reader, Slices, axial_angles, build_block
from octavo.models.vision.model import Tower
from octavo.ops.interface import Integers, Value

_BLOCK_NAMES = BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2")


@dataclass(frozen=True)
class QwenTowerSpec:
    encoder: EncoderSpec
    # Channels, frames, rows and columns.
    patch_shape: tuple[int, int, int, int]
    # A square of patches with this side becomes one token.
    merge_size: int
    output_width: int
    rope_theta: float
    # A merger's norm and its two projections.
    merger_names: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")
    # In tokens.
    window_side: int | None = None
    # From Qwen3-VL on: the side of a square of learnt positions, which is stretched over the image. The patches'
    # projection then has a bias.
    position_side: int | None = None
    # The blocks whose outputs become the deep features.
    tapped_blocks: tuple[int, ...] = ()
    prefixes: tuple[str, ...] = ("model.visual.", "visual.", "model.language_model.visual.")

    def build(self, builder: LayerBuilder) -> QwenTower:
        return QwenTower(builder, self)


class QwenTower(Tower):
    def __init__(self, builder: LayerBuilder, spec: QwenTowerSpec) -> None:
        self._spec, self._ops, encoder = spec, builder.ops, spec.encoder
        name = next((own for own in spec.prefixes if builder.has(f"{own}patch_embed.proj")), spec.prefixes[0])
        side, width = spec.position_side, encoder.width
        self.token_pixels = (spec.merge_size * spec.patch_shape[-1]) ** 2
        self._embed = builder.flattened_linear(f"{name}patch_embed.proj", width, spec.patch_shape, bias=bool(side))
        if side:
            self._positions = builder.checkpoint.matrix(f"{name}pos_embed", side**2, width).dequantize().clone()
        blocks = [build_block(builder, encoder, f"{name}blocks.{i}", _BLOCK_NAMES) for i in range(encoder.depth)]
        angles = axial_angles(builder.ops, encoder.attention.head_size, spec.rope_theta)
        self._encoder = Encoder(builder, encoder, blocks, angles)
        self._mergers = [(encoder.depth - 1, _merger(builder, spec, f"{name}merger", is_deep=False))]
        # The decoder takes the features in the order of the blocks, however the config lists them.
        for block, number in sorted((block, number) for number, block in enumerate(spec.tapped_blocks)):
            self._mergers.append((block, _merger(builder, spec, f"{name}deepstack_merger_list.{number}", is_deep=True)))

    def coordinates(self, image: ImageInput) -> Integers:
        _, rows, columns = self._token_grid(image)
        token = np.arange(image.length, dtype=np.int32)
        return np.stack([token // (rows * columns), token // columns % rows, token % columns], axis=1)

    def blank_image(self, token_count: int) -> ImageInput:
        tokens = math.isqrt(token_count - 1) + 1
        side = tokens * self._spec.merge_size
        patches = np.zeros((side**2, math.prod(self._spec.patch_shape)), np.float32)
        return ImageInput(b"", 0, tokens**2, patches, (1, side, side))

    def encode(self, image: ImageInput, piece: int, slice_work: float) -> Slices:
        frames, rows, columns = self._token_grid(image)
        ops, merge, side = self._ops, self._spec.merge_size, self._spec.window_side or 1
        # Tokens are sorted by window, so that each window is one segment. Those at the edges may be smaller.
        row, column = np.divmod(np.arange(rows * columns), columns)
        window = row // side * -(-columns // side) + column // side
        order = np.argsort(window, kind="stable")
        borders = np.concatenate([[0], np.bincount(window).cumsum()]) * merge**2
        inner = np.arange(merge**2)
        patch_order = (order[:, None] * merge**2 + inner).ravel()
        coordinates = [row[order, None] * merge + inner // merge, column[order, None] * merge + inner % merge]
        positions = np.stack(coordinates, axis=2).reshape(-1, 2)
        patches = image.patches.reshape(frames, patch_order.size, -1)[piece]

        def embed(own: slice) -> Value:
            x = self._embed(ops.from_tensor(torch.from_numpy(patches[patch_order[own]])))
            if not self._spec.position_side:
                return x
            return ops.add(x, ops.from_tensor(self._stretch_positions(positions[own], image.grid[1:])))

        encoding = yield from self._encoder.run(embed, positions, borders, self._mergers, slice_work)
        return encoding[torch.from_numpy(np.argsort(order))] if self._spec.window_side else encoding

    def _token_grid(self, image: ImageInput) -> tuple[int, int, int]:
        frames, rows, columns = image.grid
        return frames, rows // self._spec.merge_size, columns // self._spec.merge_size

    def _stretch_positions(self, positions: Integers, size: tuple[int, ...]) -> torch.Tensor:
        """Bilinear, with the corners of the table on those of the image."""
        side = self._spec.position_side or 1
        exact = torch.from_numpy(positions).float() * (side - 1) / (torch.tensor(size) - 1).clamp(min=1)
        low = exact.long()
        neighbours = [(low, 1 - (exact - low)), ((low + 1).clamp(max=side - 1), exact - low)]
        total = torch.zeros(len(positions), self._spec.encoder.width)
        for rows, row_shares in neighbours:
            for columns, column_shares in neighbours:
                total += self._positions[rows[:, 0] * side + columns[:, 1]] * (row_shares[:, :1] * column_shares[:, 1:])
        return total


def _merger(builder: LayerBuilder, spec: QwenTowerSpec, name: str, *, is_deep: bool) -> Reader:
    """That of a deep feature normalises a token's patches together, and the last one each by itself."""
    ops, width = builder.ops, spec.encoder.width * spec.merge_size**2
    norm_name, inner, outer = (f"{name}.{part}" for part in spec.merger_names)
    norm = builder.norm(norm_name, width if is_deep else spec.encoder.width, spec.encoder.norm)
    join = ops.join_rows(spec.merge_size**2)
    mlp = builder.mlp([inner], outer, (width, width, spec.output_width), "gelu", bias=True)
    return lambda x, rows: ops.to_tensor(mlp(norm(join(x)) if is_deep else join(norm(x))))
