"""A weight that is still in its file. `cpu` decodes it straight into its panels, and all else reads it when used."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from io import RawIOBase
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Rows, Weight


class StoredFile(Protocol):
    def open_bytes(self) -> AbstractContextManager[RawIOBase]: ...


class Piece(NamedTuple):
    """Where one piece of every block lies. Along a row, they follow each other."""

    file: StoredFile
    start: int
    row_stride: int


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """Each bit of what `cpu` keeps must be a stored bit, or the exclusive or of several, and may be inverted.

    So a few samples tell the native code all about a format, and `decode` is its only description.
    """

    # The values in a block.
    block_size: int
    # Such as the bytes of a block's codes and those of its scale, where the two are stored apart.
    piece_bytes: tuple[int, ...]
    # [rows, bytes] of uint8, one block in each row -> their weight
    decode: Callable[[Tensor], Weight]

    def samples(self) -> Weight:
        """The block of zeros, and then a block for each bit, in which only that bit is set."""
        bits = 8 * sum(self.piece_bytes)
        return self.decode(torch.from_numpy(np.packbits(np.eye(1 + bits, bits, -1, bool), axis=1, bitorder="little")))


def _view_floats(dtype: torch.dtype, octets: Tensor) -> Weight:
    return FloatWeight(octets.view(dtype))


_FLOAT_FORMATS = {dtype: BlockFormat(1, (dtype.itemsize,), partial(_view_floats, dtype)) for dtype in FLOAT_TYPES}


@dataclass(frozen=True, eq=False)
class Blocks:
    format: BlockFormat
    pieces: tuple[Piece, ...]
    rows: int
    inputs: int
    # [rows]: the stored row of each. None if they are in order.
    order: NDArray[np.int32] | None = None


class StoredWeight(Weight):
    def __init__(self, blocks: Blocks, read: Callable[[], Weight]) -> None:
        """`read` gives the same weight in memory, or raises the error that says what is wrong with the file."""
        self.blocks, self._read = blocks, read

    @cached_property
    def loaded(self) -> Weight:
        return self._read()

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks.rows, self.blocks.inputs

    def dequantize(self, rows: Rows = slice(None)) -> Tensor:
        return self.loaded.dequantize(rows)

    def scaled(self, factors: Tensor) -> Weight:
        return self.loaded.scaled(factors)

    def select_rows(self, rows: Rows) -> Any:
        blocks, read = self.blocks, self._read
        order = np.arange(blocks.rows, dtype=np.int32) if blocks.order is None else blocks.order
        order = np.ascontiguousarray(order[rows if isinstance(rows, slice) else rows.numpy()])
        return type(self)(replace(blocks, rows=len(order), order=order), lambda: read().select_rows(rows))

    def map_tensors(self, convert: Callable[[Tensor], Tensor]) -> Any:
        return self.loaded.map_tensors(convert)


class StoredFloats(StoredWeight, FloatWeight):
    @classmethod
    def of(cls, dtype: torch.dtype, piece: Piece, rows: int, inputs: int, read: Callable[[], Weight]) -> StoredFloats:
        return cls(Blocks(_FLOAT_FORMATS[dtype], (piece,), rows, inputs), read)

    @property
    def dtype(self) -> torch.dtype:
        return next(dtype for dtype, own in _FLOAT_FORMATS.items() if own is self.blocks.format)

    @property
    def values(self) -> Tensor:
        assert isinstance(self.loaded, FloatWeight)
        return self.loaded.values


def in_memory(weight: Weight) -> Weight:
    return weight.loaded if isinstance(weight, StoredWeight) else weight
