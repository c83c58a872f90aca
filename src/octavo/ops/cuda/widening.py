"""A product by cuBLAS with a weight that is read a slice at a time, so that no wide copy of the whole exists."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.interface import Projection
from octavo.weights.rows import row_slices

# Enough rows that cuBLAS fills a large GPU, in 128 MiB.
VALUES_AT_ONCE = 1 << 26


class WideningProduct:
    trial_rows = (1,)

    def __init__(
        self,
        target: Target,
        projection: Projection,
        widen: Callable[[slice], Tensor],
        values_at_once: int = VALUES_AT_ONCE,
    ) -> None:
        """`widen` gives some of the weight's rows in the type of the activations."""
        self._widen, self._dtype = widen, target.result_dtype(projection)
        self._outputs, inputs = projection.matrix.shape
        self._slices = list(row_slices(self._outputs, inputs, values_at_once))
        self._bias = None if projection.bias is None else projection.bias.to(target.device, self._dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        result = x.new_empty(len(x), self._outputs, dtype=self._dtype)
        for rows in self._slices:
            if result.dtype == x.dtype:
                torch.mm(x, self._widen(rows).T, out=result[:, rows])
            else:
                result[:, rows] = _multiply_into_float32(x, self._widen(rows).T)
        return result if self._bias is None else result.add_(self._bias)


def _multiply_into_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and torch.__version__ >= "2.8":
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
