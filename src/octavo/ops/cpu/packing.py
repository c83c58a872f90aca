"""Hands each form of a weight to the native packer."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.ops.cpu import _native
from octavo.weights.forms import Float8Weight, FloatWeight, Groups, IntegerWeight, QuantizedWeight, TableWeight, Weight


def pack(context: _native.Context, weight: Weight) -> _native.Matrix:
    if isinstance(weight, FloatWeight):
        encoding = _native.Encoding[dtype_name(weight.values.dtype)]
        return _native.Matrix(context, encoding, weight.shape[1], _byte_rows(weight.values))

    assert isinstance(weight, QuantizedWeight)
    planes = [(_native.Role.scale, level) for level in weight.scales]
    zero_point, table = 0, []
    if isinstance(weight, IntegerWeight):
        encoding = _native.Encoding[f"int{weight.bits}"]
        planes += [(_native.Role.offset, level) for level in weight.offsets]
        if isinstance(weight.zero_points, Groups):
            planes.append((_native.Role.zero_point, weight.zero_points))
            # The middle of the range keeps both the integer sums and their corrections small.
            zero_point = 2 ** (weight.bits - 1)
        else:
            zero_point = weight.zero_points
    elif isinstance(weight, TableWeight):
        encoding, table = _native.Encoding.table4, weight.table.tolist()
    else:
        assert isinstance(weight, Float8Weight)
        encoding = _native.Encoding[dtype_name(weight.codes.dtype)]
    return _native.Matrix(
        context,
        encoding,
        weight.inputs,
        _byte_rows(weight.codes),
        [
            (role, _native.ScalarType[dtype_name(groups.values.dtype)], groups.size, _byte_rows(groups.values))
            for role, groups in planes
        ],
        zero_point,
        table,
        None if weight.input_order is None else weight.input_order.int().contiguous().numpy(),
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _byte_rows(table: torch.Tensor) -> NDArray[np.uint8]:
    # Flat first: a single column counts as contiguous with any stride, but cannot be viewed as bytes.
    flat = table.contiguous().as_strided((table.numel(),), (1,))
    return flat.view(torch.uint8).reshape(len(table), -1).numpy()
