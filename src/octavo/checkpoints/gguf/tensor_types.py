"""The kinds of a GGUF tensor's type, and how each reads its rows into an in-memory form."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedIOBase, BytesIO
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from octavo.checkpoints.gguf.bit_fields import Array
from octavo.checkpoints.part import Part, covering, shifted, widened
from octavo.weights.codes import pack_codes
from octavo.weights.forms import (
    Float8Weight,
    FloatWeight,
    Groups,
    IntegerWeight,
    NarrowType,
    QuantizedWeight,
    TableWeight,
    Weight,
)
from octavo.weights.rows import convert_rows
from octavo.weights.sharding import select_columns
from octavo.weights.stored import BlockFormat, Blocks, Piece, StoredFloats, StoredWeight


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

    def locate(self, piece: Piece, part: Part, read: Callable[[], Weight]) -> Weight:
        """The piece starts at the part's first value."""
        return StoredFloats.of(self.dtype, piece, part.height, part.width, read)

    def read(self, file: BufferedIOBase, part: Part) -> Weight:
        """The file is at the start of the part's first row."""

        def whole_rows(count: int) -> Tensor:
            values = torch.empty(count, part.inputs, dtype=self.dtype)
            _fill(values.view(torch.uint8).numpy(), file)
            return values

        def convert(rows: slice) -> list[Tensor]:
            return [whole_rows(rows.stop - rows.start)[:, part.columns]]

        if part.width == part.inputs:
            return FloatWeight(whole_rows(part.height))
        return FloatWeight(convert_rows(part.height, part.inputs, convert)[0])


@dataclass(frozen=True)
class BlockType(ABC):
    name: str
    # The values in a block.
    block_size: int
    # A block's fields. Each `V` field is a run of bytes whose bit fields hold the codes.
    layout: list[Any]
    # Blocks -> the levels of their scales, finest first; and as many levels of offsets, if they have any.
    levels: Callable[[Array], Sequence[Array | Tensor]]
    # Of the levels whose groups are the smallest.
    narrow: NarrowType | None = field(default=None, kw_only=True)
    # Whether decoding it takes more than a `BlockFormat` allows.
    needs_arithmetic: bool = field(default=False, kw_only=True)

    @abstractmethod
    def pack(self, blocks: Array) -> Tensor:
        """Their codes, as the form holds them."""

    @abstractmethod
    def form(self, codes: Tensor, inputs: int, levels: tuple[Groups, ...]) -> Weight: ...

    def stored_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block_size * self._block_bytes

    def packed_bytes(self, shape: Sequence[int]) -> int:
        """On `cpu`, which keeps narrow levels narrow."""
        return math.prod(shape) // self.block_size * self._packed_block_bytes

    def locate(self, piece: Piece, part: Part, read: Callable[[], Weight]) -> Weight:
        """The piece starts at the block of the part's first value."""
        if self.needs_arithmetic or widened(part.columns, self.block_size) != part.columns:
            return read()
        return StoredWeight(Blocks(self._format, (piece,), part.height, part.width), read)

    def read(self, file: BufferedIOBase, part: Part) -> Weight:
        """The file is at the start of the part's first row. A row is about a page, too short to seek in."""
        window = widened(part.columns, self.block_size)
        inputs = window.stop - window.start

        def convert(rows: slice) -> list[Tensor]:
            count = rows.stop - rows.start
            # As plain bytes, which NumPy copies much faster than fields.
            stored = np.empty((count, part.inputs // self.block_size), f"V{self._block_bytes}")
            _fill(stored, file)
            blocks = stored[:, covering(window, self.block_size)].ravel().view(self.layout)
            return [piece.reshape(count, -1) for piece in (self.pack(blocks), *map(_finite, self.levels(blocks)))]

        codes, *levels = convert_rows(part.height, part.inputs, convert)
        most = max((level.shape[1] for level in levels), default=0)
        groups = [
            Groups(level, inputs // level.shape[1], self.narrow if level.shape[1] == most else None) for level in levels
        ]
        return select_columns(self.form(codes, inputs, tuple(groups)), shifted(part.columns, -window.start))

    def _decode(self, blocks: Tensor) -> Weight:
        return self.read(BytesIO(blocks.numpy().tobytes()), Part.of(len(blocks), self.block_size))

    @cached_property
    def _block_bytes(self) -> int:
        return np.dtype(self.layout).itemsize

    @cached_property
    def _format(self) -> BlockFormat:
        return BlockFormat(self.block_size, (self._block_bytes,), self._decode)

    @cached_property
    def _packed_block_bytes(self) -> int:
        block = self._decode(torch.zeros(1, self._block_bytes, dtype=torch.uint8))
        assert isinstance(block, QuantizedWeight)
        return block.codes.nbytes + sum(
            level.values.nbytes // (2 if level.narrow else 1) for level in block.all_groups()
        )


@dataclass(frozen=True)
class IntegerType(BlockType):
    bits: int
    zero_point: int
    # Blocks -> their codes, a byte each, in words of any size.
    codes: Callable[[Array], Array]
    has_offsets: bool = False

    def pack(self, blocks: Array) -> Tensor:
        return _pack(self.codes(blocks), self.bits)

    def form(self, codes: Tensor, inputs: int, levels: tuple[Groups, ...]) -> Weight:
        count = len(levels) // 2 if self.has_offsets else len(levels)
        scales, offsets = levels[:count], levels[count:]
        return IntegerWeight(
            codes=codes, inputs=inputs, bits=self.bits, zero_points=self.zero_point, scales=scales, offsets=offsets
        )


@dataclass(frozen=True)
class TableType(BlockType):
    table: Sequence[float]
    codes: Callable[[Array], Array]

    def pack(self, blocks: Array) -> Tensor:
        return _pack(self.codes(blocks), 4)

    def form(self, codes: Tensor, inputs: int, levels: tuple[Groups, ...]) -> Weight:
        return TableWeight(codes=codes, inputs=inputs, scales=levels, table=torch.tensor(self.table).float())


class Float8Type(BlockType):
    """A block is one value. The matrix's scale is a tensor of its own."""

    def pack(self, blocks: Array) -> Tensor:
        codes = blocks.view(np.uint8)
        if (codes & 0x7F).max() == 0x7F:
            raise DamagedTensorError("has a value that is not a finite number")
        return torch.from_numpy(codes)

    def form(self, codes: Tensor, inputs: int, levels: tuple[Groups, ...]) -> Weight:
        ones = Groups(torch.ones(len(codes), 1), inputs)
        return Float8Weight(codes=codes.view(torch.float8_e4m3fn), inputs=inputs, scales=(ones,))

    packed_bytes = BlockType.stored_bytes


TensorType: TypeAlias = FloatType | BlockType


def _fill(array: Array, file: BufferedIOBase) -> None:
    if file.readinto(array.view(np.uint8).data) != array.nbytes:
        raise DamagedTensorError("ends early")


def _pack(codes: Array, bits: int) -> Tensor:
    return pack_codes(torch.from_numpy(codes.reshape(1, -1).view(np.uint8)), bits)


def _finite(level: Array | Tensor) -> Tensor:
    """Compact. Garbage in a file soon shows as a float with all the bits of its exponent set."""
    values = level if isinstance(level, Tensor) else torch.from_numpy(level.copy())
    exponent = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}.get(values.dtype)
    if exponent and (values.view(torch.int16).numpy() & exponent).max() == exponent:
        raise DamagedTensorError("has a scale that is not a finite number")
    return values
