"""Hands each form of a weight to the native packer."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.ops.cpu import _native
from octavo.weights.forms import Weight


def pack(context: _native.Context, weight: Weight) -> _native.Matrix:
    encoding = _native.Encoding[dtype_name(weight.values.dtype)]
    return _native.Matrix(context, encoding, weight.shape[1], _byte_rows(weight.values))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _byte_rows(table: torch.Tensor) -> NDArray[np.uint8]:
    return table.contiguous().view(torch.uint8).numpy()
