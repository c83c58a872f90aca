"""The types of a GGUF tensor, and how the blocks of each become an in-memory form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.checkpoints.part import Part, covering, shifted, widened
from octavo.weights.codes import pack_codes
from octavo.weights.forms import FloatWeight, Groups, IntegerWeight, Weight
from octavo.weights.rows import convert_rows
from octavo.weights.sharding import select_columns

Array: TypeAlias = NDArray[Any]


class DamagedTensorError(Exception):
    """Its message goes on from the tensor's name."""


@dataclass(frozen=True)
class FloatType:
    name: str
    dtype: torch.dtype
    block_size = 1

    def stored_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    packed_bytes = stored_bytes

    def read(self, file: BufferedIOBase, part: Part) -> Weight:
        """The file is at the start of the part's first row."""

        def whole_rows(count: int) -> torch.Tensor:
            values = torch.empty(count, part.inputs, dtype=self.dtype)
            _fill(values.view(torch.uint8).numpy(), file)
            return values

        def convert(rows: slice) -> list[torch.Tensor]:
            return [whole_rows(rows.stop - rows.start)[:, part.columns]]

        if part.width == part.inputs:
            return FloatWeight(whole_rows(part.height))
        return FloatWeight(convert_rows(part.height, part.inputs, convert)[0])


@dataclass(frozen=True)
class BlockType:
    name: str
    # The values in a block.
    block_size: int
    bits: int
    zero_point: int
    # A block's fields. Each `V` field is a run of bytes whose bit fields hold the codes.
    layout: list[Any]
    # Blocks -> their codes, a byte each, in words of any size.
    codes: Callable[[Array], Array]
    # Blocks -> the levels of their scales, finest first; and as many levels of offsets, if they have any.
    levels: Callable[[Array], list[Array]]
    has_offsets: bool = False

    def stored_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block_size * np.dtype(self.layout).itemsize

    packed_bytes = stored_bytes

    def read(self, file: BufferedIOBase, part: Part) -> Weight:
        """The file is at the start of the part's first row. A row is about a page, too short to seek in."""
        window = widened(part.columns, self.block_size)
        inputs = window.stop - window.start

        def convert(rows: slice) -> list[torch.Tensor]:
            count = rows.stop - rows.start
            # As plain bytes, which NumPy copies much faster than fields.
            stored = np.empty((count, part.inputs // self.block_size), f"V{np.dtype(self.layout).itemsize}")
            _fill(stored, file)
            blocks = stored[:, covering(window, self.block_size)].ravel().view(self.layout)
            fields = [self.codes(blocks).view(np.uint8), *map(_finite, self.levels(blocks))]
            codes, *levels = (torch.from_numpy(field.reshape(count, -1)) for field in fields)
            return [pack_codes(codes, self.bits), *levels]

        codes, *levels = convert_rows(part.height, part.inputs, convert)
        groups = tuple(Groups(level, inputs // level.shape[1]) for level in levels)
        scale_levels = len(groups) // 2 if self.has_offsets else len(groups)
        weight = IntegerWeight(
            codes=codes,
            inputs=inputs,
            bits=self.bits,
            zero_points=self.zero_point,
            scales=groups[:scale_levels],
            offsets=groups[scale_levels:],
        )
        return select_columns(weight, shifted(part.columns, -window.start))


TensorType: TypeAlias = FloatType | BlockType


def _fill(array: Array, file: BufferedIOBase) -> None:
    if file.readinto(array.view(np.uint8).data) != array.nbytes:
        raise DamagedTensorError("ends early")


def _finite(level: Array) -> Array:
    """A compact copy. Garbage in a file soon shows as a float16 with all the bits of its exponent set."""
    level = level.copy()
    if level.dtype == np.float16 and (level.view(np.uint16) & 0x7C00).max() == 0x7C00:
        raise DamagedTensorError("has a scale that is not a finite number")
    return level


def _each_byte(value: int) -> np.uint64:
    return np.uint64(0x0101010101010101 * value)


def _words(runs: Array) -> Array:
    return np.ascontiguousarray(runs).reshape(-1).view(np.uint64)


def _spread(runs: Array, width: int) -> Array:
    """Each run of bytes becomes one run for each of its fields of `width` bits, lowest first."""
    words, mask = _words(runs), _each_byte(2**width - 1)
    fields = [(words >> np.uint64(shift) & mask).view(runs.dtype) for shift in range(0, 8, width)]
    return _words(np.stack(fields, axis=1))


def _signed_bytes(blocks: Array) -> Array:
    return _words(blocks["codes"]) ^ _each_byte(0x80)


def _nibbles(blocks: Array) -> Array:
    return _spread(blocks["low"], 4)


def _nibbles_and_bit_string(blocks: Array) -> Array:
    high = np.unpackbits(blocks["high"].copy().view(np.uint8), bitorder="little")
    codes: Array = _nibbles(blocks) | _words(high) << np.uint64(4)
    return codes


def _nibbles_and_fields(width: int) -> Callable[[Array], Array]:
    return lambda blocks: _nibbles(blocks) | _spread(blocks["high"], width) << np.uint64(4)


def _fields(*names: str) -> Callable[[Array], list[Array]]:
    return lambda blocks: [blocks[name] for name in names]


def _six_bit_levels(blocks: Array) -> list[Array]:
    """Three words hold eight scales and eight minimums.

    The first four of each are the low six bits in the bytes of one word. The last four have their low nibbles in
    the third word, and their top two bits above the first four.
    """
    scales, minimums, nibbles = blocks["group_levels"].T

    def widen(first: Array, low: Array) -> Array:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1).view(np.uint8)

    return [widen(scales, nibbles), blocks["scale"], widen(minimums, nibbles >> 4), -blocks["offset"]]


_SCALE, _OFFSET, _GROUP_LEVELS = ("scale", "<f2"), ("offset", "<f2"), ("group_levels", "<u4", 3)
_LOW, _HIGH = ("low", "V16"), ("high", "V4")
_SCALED, _SHIFTED = _fields("scale"), _fields("scale", "offset")

# By the number that a file has for each.
TYPES: dict[int, TensorType] = {
    0: FloatType("F32", torch.float32),
    1: FloatType("F16", torch.float16),
    30: FloatType("BF16", torch.bfloat16),
    8: BlockType("Q8_0", 32, 8, 128, [_SCALE, ("codes", "V32")], _signed_bytes, _SCALED),
    2: BlockType("Q4_0", 32, 4, 8, [_SCALE, _LOW], _nibbles, _SCALED),
    3: BlockType("Q4_1", 32, 4, 0, [_SCALE, _OFFSET, _LOW], _nibbles, _SHIFTED, has_offsets=True),
    6: BlockType("Q5_0", 32, 5, 16, [_SCALE, _HIGH, _LOW], _nibbles_and_bit_string, _SCALED),
    7: BlockType("Q5_1", 32, 5, 0, [_SCALE, _OFFSET, _HIGH, _LOW], _nibbles_and_bit_string, _SHIFTED, has_offsets=True),
    12: BlockType(
        "Q4_K", 256, 4, 0, [_SCALE, _OFFSET, _GROUP_LEVELS, ("low", "V32", 4)],
        _nibbles, _six_bit_levels, has_offsets=True,
    ),
    13: BlockType(
        "Q5_K", 256, 5, 0, [_SCALE, _OFFSET, _GROUP_LEVELS, ("high", "V32"), ("low", "V32", 4)],
        _nibbles_and_fields(1), _six_bit_levels, has_offsets=True,
    ),
    14: BlockType(
        "Q6_K", 256, 6, 32, [("low", "V64", 2), ("high", "V32", 2), ("group_scales", "i1", 16), _SCALE],
        _nibbles_and_fields(2), _fields("group_scales", "scale"),
    ),
}  # fmt: skip

# Known only so that a refusal can name them.
UNSUPPORTED_TYPES = {
    9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
    41: "Q1_0",
}  # fmt: skip
