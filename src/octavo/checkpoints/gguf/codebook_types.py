"""GGUF's IQ1, IQ2 and IQ3 types, in which four or eight values are an entry of a codebook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from octavo.checkpoints.gguf.bit_fields import Array, join, octets, split
from octavo.checkpoints.gguf.grids import read_grid
from octavo.checkpoints.gguf.tensor_types import BlockType
from octavo.weights.codebooks import IndexLayout, pack_entries, pack_signs
from octavo.weights.codes import UNIT
from octavo.weights.forms import CodebookWeight, Groups, Weight

# The eighth sign makes their count even.
_EIGHT_SIGNS = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)


@dataclass(frozen=True)
class CodebookType(BlockType):
    index_layout: IndexLayout
    # What the digits of an entry stand for; and what they do with their sign set, or in a codebook's second half.
    values: tuple[Sequence[float], Sequence[float]]
    # Blocks -> the parts of their units, as `weights/codebooks.py` lists them.
    parts: Callable[[Array], list[Array]]

    def pack(self, blocks: Array) -> Tensor:
        units = len(blocks) * self.block_size // UNIT
        parts = [octets(part).reshape(units, -1) for part in self.parts(blocks)]
        # As fields, which NumPy copies faster than it joins short rows.
        packed = np.empty(units, [("", f"V{part.shape[1]}") for part in parts])
        for name, part in zip(packed.dtype.names or (), parts, strict=True):
            packed[name] = part.view(packed.dtype[name])[:, 0]
        return torch.from_numpy(packed.view(np.uint8))

    def form(self, codes: Tensor, inputs: int, levels: tuple[Groups, ...]) -> Weight:
        table = torch.tensor([value for half in self.values for value in (*half, *[0] * (8 - len(half)))]).float()
        return CodebookWeight(
            codes=codes, inputs=inputs, scales=levels, table=table, codebook=self._codebook, layout=self.index_layout
        )

    @cached_property
    def _codebook(self) -> Tensor:
        layout = self.index_layout
        grid = read_grid(self.name.replace("IQ1_M", "IQ1_S"), layout.entry_size)
        if not layout.has_signs:
            grid = np.concatenate([grid, grid | 8])
        # IQ2_XS has indices of 9 bits in fields of 10.
        return torch.from_numpy(np.resize(pack_entries(grid), 2**layout.index_bits).view(np.int32))


def _signed(*magnitudes: float) -> tuple[Sequence[float], Sequence[float]]:
    return magnitudes, [-magnitude for magnitude in magnitudes]


def _odd(levels: Array) -> Array:
    odd: Array = (2 * levels + 1).astype(np.uint8)
    return odd


def _nibble_levels(blocks: Array) -> list[Array]:
    return [_odd(split(octets(blocks["group_scales"]), 4, 2)), blocks["scale"]]


def _levels_above_signs(words: Callable[[Array], Array]) -> Callable[[Array], list[Array]]:
    return lambda blocks: [_odd(words(blocks) >> 28), blocks["scale"]]


def _signs_of_words(words: Array) -> Array:
    """Four times seven signs lie under each word's scale."""
    return pack_signs(_EIGHT_SIGNS.take(split(words, 7, 4)))


def _plain_parts(blocks: Array) -> list[Array]:
    return [blocks["low"], pack_signs(octets(blocks["signs"])), blocks["high"]]


def _iq2_xs_parts(blocks: Array) -> list[Array]:
    low, high = octets(blocks["entries"]).reshape(-1, 2).T
    return [low, pack_signs(_EIGHT_SIGNS.take(high >> 1)), join(high & 1, 2)]


def _iq1_s_parts(blocks: Array) -> list[Array]:
    """A unit's 16 bits are the high bits of four indices, a scale, and the sign of the shift of all its values."""
    high = blocks["high"].copy()
    return [blocks["low"], high & 7 | high << 1 & 0x70 | high << 2 & 0x700 | high << 3 & 0x7000 | (high >> 15) * 0x8888]


def _iq1_s_levels(blocks: Array) -> list[Array]:
    return [_odd(blocks["high"] >> 12 & 7), blocks["scale"]]


def _iq1_m_levels(blocks: Array) -> list[Array]:
    """Each of four halves holds four scales, and above them a nibble of the block's float16."""
    halves = blocks["group_scales"].copy()
    first, second, third, fourth = halves.T >> 12
    return [_odd(split(halves, 3, 4)), (first | second << 4 | third << 8 | fourth << 12).view(np.float16)]


_SCALE = ("scale", "<f2")
# Each type's constant factor is in its values, so that a group's scale is an odd number times the block's.
_IQ1_VALUES = (-7 / 8, 1 / 8, 9 / 8), (-9 / 8, -1 / 8, 7 / 8)
_IQ2_VALUES = _signed(8 / 8, 25 / 8, 43 / 8)

CODEBOOK_TYPES = {
    19: CodebookType(
        "IQ1_S", 256, [_SCALE, ("low", "V32"), ("high", "<u2", 8)], _iq1_s_levels,
        IndexLayout(8, 12, False), _IQ1_VALUES, _iq1_s_parts,
    ),
    29: CodebookType(
        "IQ1_M", 256, [("low", "V32"), ("high", "V16"), ("group_scales", "<u2", 4)], _iq1_m_levels,
        IndexLayout(8, 12, False), _IQ1_VALUES, lambda blocks: [blocks["low"], blocks["high"]],
    ),
    16: CodebookType(
        "IQ2_XXS", 256, [_SCALE, ("units", "<u4", (8, 2))], _levels_above_signs(lambda blocks: blocks["units"][..., 1]),
        IndexLayout(8, 8, True), _IQ2_VALUES,
        lambda blocks: [blocks["units"][..., 0], _signs_of_words(blocks["units"][..., 1].copy())],
    ),
    17: CodebookType(
        "IQ2_XS", 256, [_SCALE, ("entries", "V64"), ("group_scales", "V8")], _nibble_levels,
        IndexLayout(8, 10, True), _IQ2_VALUES, _iq2_xs_parts,
    ),
    22: CodebookType(
        "IQ2_S", 256, [_SCALE, ("low", "V32"), ("signs", "V32"), ("high", "V8"), ("group_scales", "V8")],
        _nibble_levels, IndexLayout(8, 10, True), _IQ2_VALUES, _plain_parts,
    ),
    18: CodebookType(
        "IQ3_XXS", 256, [_SCALE, ("low", "V64"), ("signs", "<u4", 8)],
        _levels_above_signs(lambda blocks: blocks["signs"]),
        IndexLayout(4, 8, True), _signed(1, 3, 5, 7, 9, 11, 13, 15.5),
        lambda blocks: [blocks["low"], _signs_of_words(blocks["signs"].copy())],
    ),
    21: CodebookType(
        "IQ3_S", 256, [_SCALE, ("low", "V64"), ("high", "V8"), ("signs", "V32"), ("group_scales", "V4")],
        _nibble_levels, IndexLayout(4, 9, True), _signed(1, 3, 5, 7, 9, 11, 13, 15), _plain_parts,
    ),
}  # fmt: skip
