"""The forms that a matrix of [outputs, inputs] takes in memory. Checkpoint formats end here, without loss."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from octavo.weights.codebooks import LAYOUTS, IndexLayout, expand_indices
from octavo.weights.codes import BIT_WIDTHS, UNIT, unpack_codes

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
SMALLEST_GROUP = 16
Rows: TypeAlias = slice | Tensor
NarrowType: TypeAlias = Literal["uint4", "e4m3", "e8m0"]
Form = TypeVar("Form", bound="Weight")


class Weight(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def dequantize(self, rows: Rows = slice(None)) -> Tensor:
        """Those rows, in float32."""

    @abstractmethod
    def scaled(self, factors: Tensor) -> Weight:
        """Each row times its factor, which is a float32."""

    def select_rows(self: Form, rows: Rows) -> Form:
        def select(table: Tensor) -> Tensor:
            if isinstance(rows, slice):
                return table[rows]
            # As bytes, because not every release of PyTorch can index float8.
            plain = table.view(torch.uint8) if table.dtype.itemsize == 1 else table
            return plain.index_select(0, rows).view(table.dtype)

        # Every table has a row for each output, and the lists are shared by all.
        return self.map_tensors(lambda tensor: select(tensor) if tensor.ndim == 2 else tensor)

    def map_tensors(self: Form, convert: Callable[[Tensor], Tensor]) -> Form:
        """The same weight over converted tensors, such as copies."""
        converted: Form = _map_tensors(self, convert)
        return converted


@dataclass(frozen=True)
class FloatWeight(Weight):
    # [outputs, inputs] of float32, float16 or bfloat16
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def dequantize(self, rows: Rows = slice(None)) -> Tensor:
        return self.values[rows].float()

    def scaled(self, factors: Tensor) -> Weight:
        return FloatWeight(self.values * factors[:, None])


@dataclass(frozen=True)
class Groups:
    """A number for each output and each run of `size` stored columns."""

    # [outputs, groups] of a float type, int8 or uint8
    values: Tensor
    # A multiple of 16, unless one group covers the row. The last group may be short.
    size: int
    # A type of half the size that holds each value too, and in which a back end may keep them. The values are then
    # of uint8, float16 and bfloat16, in that order.
    narrow: NarrowType | None = None

    def expand(self, rows: Rows, columns: int) -> Tensor:
        values = self.values[rows].float()
        return values if values.shape[1] == 1 else values.repeat_interleave(self.size, dim=1)[:, :columns]


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(Weight):
    """Each stored column is its code's value, times the product of the `scales`."""

    codes: Tensor
    inputs: int
    # One level, or more where the scales are themselves quantised or scaled.
    scales: tuple[Groups, ...]
    # [stored columns] of int32: the input that each one multiplies, or -1 for none. An input may be named twice.
    # None stores the inputs in order.
    input_order: Tensor | None = None

    def __post_init__(self) -> None:
        if self.codes.shape[1] != self._row_width():
            raise ValueError(f"rows of {self.codes.shape[1]} do not hold {self.columns} codes")
        for groups in self.all_groups():
            expected = (len(self.codes), math.ceil(self.columns / groups.size))
            if groups.values.shape != expected:
                raise ValueError(f"groups have the shape {list(groups.values.shape)}, and not {list(expected)}")
            if groups.size % SMALLEST_GROUP and expected[1] > 1:
                raise ValueError(f"the group size {groups.size} is no multiple of {SMALLEST_GROUP}")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def columns(self) -> int:
        return self.inputs if self.input_order is None else len(self.input_order)

    def all_groups(self) -> Iterator[Groups]:
        yield from self.scales

    def dequantize(self, rows: Rows = slice(None)) -> Tensor:
        stored = self._stored_values(rows)
        if self.input_order is None:
            return stored
        # Column 0 collects the padding.
        return stored.new_zeros(len(stored), 1 + self.inputs).index_add_(1, self.input_order + 1, stored)[:, 1:]

    def scaled(self, factors: Tensor) -> Weight:
        return dataclasses.replace(self, scales=(*self.scales, self._by_row(factors)))

    def _by_row(self, factors: Tensor) -> Groups:
        return Groups(factors[:, None].contiguous(), self.columns)

    @abstractmethod
    def _row_width(self) -> int: ...

    @abstractmethod
    def _stored_values(self, rows: Rows) -> Tensor: ...

    def _product(self, levels: tuple[Groups, ...], rows: Rows) -> Tensor:
        first, *others = (level.expand(rows, self.columns) for level in levels)
        for other in others:
            first = first * other
        return first


@dataclass(frozen=True, kw_only=True)
class IntegerWeight(QuantizedWeight):
    """(code - zero point) * scales + offsets. The codes are unsigned, from `pack_codes`."""

    bits: int
    zero_points: Groups | int
    # Levels to be multiplied, like the scales; none for no offset.
    offsets: tuple[Groups, ...] = ()

    def all_groups(self) -> Iterator[Groups]:
        yield from (*self.scales, *self.offsets)
        if isinstance(self.zero_points, Groups):
            yield self.zero_points

    def scaled(self, factors: Tensor) -> Weight:
        level = self._by_row(factors)
        return dataclasses.replace(self, scales=(*self.scales, level), offsets=self.offsets and (*self.offsets, level))

    def _row_width(self) -> int:
        if self.bits not in BIT_WIDTHS:
            raise ValueError(f"codes of {self.bits} bits are not supported")
        return math.ceil(self.columns / UNIT) * UNIT * self.bits // 8

    def _stored_values(self, rows: Rows) -> Tensor:
        codes = unpack_codes(self.codes[rows], self.bits)[:, : self.columns].float()
        zero = self.zero_points
        codes -= zero.expand(rows, self.columns) if isinstance(zero, Groups) else zero
        values = codes * self._product(self.scales, rows)
        return values + self._product(self.offsets, rows) if self.offsets else values


@dataclass(frozen=True, kw_only=True)
class TableWeight(QuantizedWeight):
    """table[code] * scales. The codes have 4 bits, from `pack_codes`."""

    # [16] of float32
    table: Tensor

    def nibbles(self, rows: Rows) -> Tensor:
        return self.codes[rows]

    def _row_width(self) -> int:
        return math.ceil(self.columns / UNIT) * UNIT // 2

    def _stored_values(self, rows: Rows) -> Tensor:
        codes = unpack_codes(self.nibbles(rows), 4)[:, : self.columns]
        return self.table[codes.int()] * self._product(self.scales, rows)


@dataclass(frozen=True, kw_only=True)
class CodebookWeight(TableWeight):
    """Each run of four or eight codes is an entry of a codebook. `codes` holds their indices: see `codebooks.py`."""

    # [2 ** index_bits] of int32
    codebook: Tensor
    layout: IndexLayout

    def nibbles(self, rows: Rows) -> Tensor:
        return expand_indices(self.codes[rows], self.layout, self.codebook)

    def _row_width(self) -> int:
        if self.layout not in LAYOUTS or len(self.codebook) != 2**self.layout.index_bits:
            raise ValueError(f"a codebook of {len(self.codebook)} entries with {self.layout} is not supported")
        return math.ceil(self.columns / UNIT) * self.layout.unit_bytes


@dataclass(frozen=True, kw_only=True)
class Float8Weight(QuantizedWeight):
    """code * scales. The codes are [outputs, columns] of float8_e4m3fn."""

    def _row_width(self) -> int:
        return self.columns

    def _stored_values(self, rows: Rows) -> Tensor:
        # Not every release of PyTorch can index float8.
        return self.codes.view(torch.uint8)[rows].view(self.codes.dtype).float() * self._product(self.scales, rows)


def _map_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(_map_tensors(item, convert) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _map_tensors(getattr(value, field.name), convert) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
