"""Hands each form of a weight to the native packer."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from octavo.ops.cpu import _native
from octavo.weights.forms import (
    CodebookWeight,
    Float8Weight,
    FloatWeight,
    Groups,
    IntegerWeight,
    QuantizedWeight,
    TableWeight,
    Weight,
)
from octavo.weights.fp4 import narrow_e4m3, narrow_e8m0
from octavo.weights.rows import convert_rows
from octavo.weights.stored import BlockFormat, Blocks, StoredWeight

if sys.platform == "win32":
    from msvcrt import get_osfhandle as _system_handle
else:
    _system_handle = int


def pack(context: _native.Context, weight: Weight) -> _native.Matrix:
    if not isinstance(weight, StoredWeight):
        return _native.Matrix(context, *_describe(weight))
    try:
        return _read(context, weight.blocks)
    except _native.ReadError:
        # The checkpoint's own reader names the file, the tensor and the fault.
        return pack(context, weight.loaded)


def _read(context: _native.Context, blocks: Blocks) -> _native.Matrix:
    with ExitStack() as files:
        pieces = [
            (_system_handle(files.enter_context(file.open_bytes()).fileno()), start, row_stride)
            for file, start, row_stride in blocks.pieces
        ]
        count = blocks.inputs // blocks.format.block_size
        return _native_format(blocks.format).read(context, pieces, blocks.rows, count, blocks.order)


@cache
def _native_format(block_format: BlockFormat) -> _native.BlockFormat:
    return _native.BlockFormat(block_format.piece_bytes, *_describe(block_format.samples()))


def _describe(weight: Weight) -> tuple[Any, ...]:
    """The arguments of a native matrix, after its context."""
    if isinstance(weight, FloatWeight):
        return _native.Encoding[dtype_name(weight.dtype)], weight.shape[1], _byte_rows(weight.values)

    assert isinstance(weight, QuantizedWeight)
    planes = [(_native.Role.scale, level) for level in weight.scales]
    zero_point, table, codebook = 0, [], None
    if isinstance(weight, IntegerWeight):
        encoding = _native.Encoding[f"int{weight.bits}"]
        planes += [(_native.Role.offset, level) for level in weight.offsets]
        if isinstance(weight.zero_points, Groups):
            planes.append((_native.Role.zero_point, weight.zero_points))
            # The middle of the range keeps both the integer sums and their corrections small.
            zero_point = 2 ** (weight.bits - 1)
        else:
            zero_point = weight.zero_points
    elif isinstance(weight, CodebookWeight):
        encoding, table, codebook = _native.Encoding.codebook, weight.table.tolist(), weight.codebook.numpy()
    elif isinstance(weight, TableWeight):
        encoding, table = _native.Encoding.table4, weight.table.tolist()
    else:
        assert isinstance(weight, Float8Weight)
        encoding = _native.Encoding[dtype_name(weight.codes.dtype)]
    return (
        encoding,
        weight.inputs,
        _byte_rows(weight.codes),
        [_plane(role, groups) for role, groups in planes],
        zero_point,
        table,
        None if weight.input_order is None else weight.input_order.int().contiguous().numpy(),
        codebook,
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plane(role: _native.Role, groups: Groups) -> tuple[_native.Role, _native.ScalarType, int, NDArray[np.uint8]]:
    values = groups.values
    if groups.narrow is not None:
        narrow = {"uint4": _narrow_uint4, "e4m3": narrow_e4m3, "e8m0": narrow_e8m0}[groups.narrow]
        (values,) = convert_rows(len(values), values.shape[1], lambda rows: [narrow(groups.values[rows])])
    return role, _native.ScalarType[groups.narrow or dtype_name(values.dtype)], groups.size, _byte_rows(values)


def _narrow_uint4(values: torch.Tensor) -> torch.Tensor:
    pairs = functional.pad(values, (0, -values.shape[1] % 8)).contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def _byte_rows(table: torch.Tensor) -> NDArray[np.uint8]:
    # Flat first: a single column counts as contiguous with any stride, but cannot be viewed as bytes.
    flat = table.contiguous().as_strided((table.numel(),), (1,))
    return flat.view(torch.uint8).reshape(len(table), -1).numpy()
