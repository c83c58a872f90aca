"""A kernel sees only addresses, so a table of the wrong shape must not reach it."""

from __future__ import annotations

from torch import Tensor


def require_width(table: Tensor, width: int) -> None:
    if table.shape[1] != width:
        raise ValueError(f"the layer takes rows of {width}, and not of {table.shape[1]}")


def require_alike(left: Tensor, right: Tensor) -> None:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        raise ValueError(
            f"tables of {list(left.shape)} {left.dtype} and {list(right.shape)} {right.dtype} do not match"
        )
