"""Joins weights that take the same input into one, where their forms allow it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.weights.forms import Weight


class _UnlikeError(Exception):
    pass


def stack_rows(weights: Sequence[Weight]) -> Weight | None:
    """One weight with the rows of all, or None if they differ in more than their values."""
    try:
        stacked: Weight = weights[0] if len(weights) == 1 else _stack(weights)
    except _UnlikeError:
        return None
    return stacked


def _stack(parts: Sequence[Any]) -> Any:
    first = parts[0]
    _require(all(type(part) is type(first) for part in parts))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first)]
        return dataclasses.replace(first, **{name: _stack([getattr(part, name) for part in parts]) for name in names})
    if isinstance(first, tuple):
        _require(all(len(part) == len(first) for part in parts))
        return tuple(map(_stack, zip(*parts, strict=True)))
    if isinstance(first, Tensor) and first.ndim == 2:
        _require(all((part.dtype, part.shape[1]) == (first.dtype, first.shape[1]) for part in parts))
        # As bytes, because not every release of PyTorch can join float8.
        is_byte = first.dtype.itemsize == 1
        return torch.cat([part.view(torch.uint8) if is_byte else part for part in parts]).view(first.dtype)
    _require(all(torch.equal(part, first) if isinstance(first, Tensor) else part == first for part in parts))
    return first


def _require(are_alike: bool) -> None:
    if not are_alike:
        raise _UnlikeError
