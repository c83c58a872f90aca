"""The tower of Qwen2-VL and Qwen2.5-VL, which takes a whole image at any resolution."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from octavo.common.image_input import ImageInput
from octavo.models.builder import LayerBuilder
from octavo.models.vision.encoder import BlockNames, Encoder, EncoderSpec
from octavo.ops.interface import Integers, Value

BLOCK_NAMES = BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2")
# A program keeps its buffers at their largest. After an image of more patches than this, they are given back.
_MOST_PATCHES_KEPT = 4096


@dataclass(frozen=True)
class QwenTowerSpec:
    encoder: EncoderSpec
    # Channels, frames, rows and columns.
    patch_shape: tuple[int, int, int, int]
    # A square of patches with this side becomes one token.
    merge_size: int
    output_width: int
    rope_theta: float
    # The blocks that attend within square windows, and a window's side in tokens.
    windowed_blocks: frozenset[int] = frozenset()
    window_side: int | None = None
    prefixes: tuple[str, ...] = ("model.visual.", "visual.")

    def build(self, builder: LayerBuilder) -> QwenTower:
        return QwenTower(builder, self)


class QwenTower:
    def __init__(self, builder: LayerBuilder, spec: QwenTowerSpec) -> None:
        self._spec, self._ops = spec, builder.ops
        name = "model.visual" if builder.has("model.visual.patch_embed.proj") else "visual"
        width, merged_width = spec.encoder.width, spec.encoder.width * spec.merge_size**2
        self._embed = builder.flattened_linear(f"{name}.patch_embed.proj", width, spec.patch_shape, bias=False)
        # Half of a head's pairs turn with the row, and half with the column.
        half = spec.encoder.head_size // 2
        frequencies = 1 / spec.rope_theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
        axes = [0] * len(frequencies) + [1] * len(frequencies)
        self._angles = self._ops.rotary_angles(frequencies.repeat(2), 1.0, axes)
        self._encoder = Encoder(builder, spec.encoder, f"{name}.blocks", f"{name}.merger.ln_q")
        self._join = self._ops.join_rows(spec.merge_size**2)
        sizes = (merged_width, merged_width, spec.output_width)
        self._merge = builder.mlp([f"{name}.merger.mlp.0"], f"{name}.merger.mlp.2", sizes, "gelu", bias=True)
        self._program = self._ops.program(self._forward, 6)

    def pieces(self, image: ImageInput) -> tuple[int, int]:
        frames, rows, columns = self._token_grid(image)
        return frames, rows * columns

    def coordinates(self, image: ImageInput) -> Integers:
        _, rows, columns = self._token_grid(image)
        token = np.arange(image.length, dtype=np.int32)
        return np.stack([token // (rows * columns), token // columns % rows, token % columns], axis=1)

    def blank_image(self, token_count: int) -> ImageInput:
        tokens = math.isqrt(token_count)
        side = tokens * self._spec.merge_size
        patches = np.zeros((side**2, math.prod(self._spec.patch_shape)), np.float32)
        return ImageInput(b"", 0, tokens**2, patches, (1, side, side))

    def encode(self, image: ImageInput, piece: int) -> torch.Tensor:
        frames, rows, columns = self._token_grid(image)
        merge, side = self._spec.merge_size, self._spec.window_side or max(rows, columns)
        # Tokens are sorted by window, so that each window is one segment. Those at the edges may be smaller.
        row, column = np.divmod(np.arange(rows * columns), columns)
        window = row // side * -(-columns // side) + column // side
        order = np.argsort(window, kind="stable")
        window_starts = np.concatenate([[0], np.bincount(window).cumsum()]) * merge**2
        inner = np.arange(merge**2)
        patch_order = order[:, None] * merge**2 + inner  # [tokens, patches of a token]
        patch_rows, patch_columns = (
            row[order, None] * merge + inner // merge,
            column[order, None] * merge + inner % merge,
        )
        positions = np.stack([patch_rows, patch_columns], axis=2)
        lists = (patch_order, positions, window_starts, window_starts[[0, -1]], np.argsort(order))

        patches = torch.from_numpy(image.patches.reshape(frames, patch_order.size, -1)[piece])
        try:
            inputs = [values.astype(np.int32).ravel() for values in lists]
            return self._ops.to_tensor(self._program(self._ops.from_tensor(patches), *inputs))
        finally:
            if len(patches) > _MOST_PATCHES_KEPT:
                self._program = self._ops.program(self._forward, 6)

    def _token_grid(self, image: ImageInput) -> tuple[int, int, int]:
        frames, rows, columns = image.grid
        return frames, rows // self._spec.merge_size, columns // self._spec.merge_size

    def _forward(
        self, patches: Value, patch_order: Value, positions: Value, windows: Value, whole: Value, token_order: Value
    ) -> Value:
        spec, select_rows = self._spec, self._ops.select_rows
        segments = [windows if index in spec.windowed_blocks else whole for index in range(spec.encoder.depth)]
        x = self._encoder(select_rows(self._embed(patches), patch_order), self._angles(positions), segments)
        return select_rows(self._merge(self._join(x)), token_order)
