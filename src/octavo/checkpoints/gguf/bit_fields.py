"""Takes the fields of a few bits out of the bytes of many GGUF blocks at once."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def each_byte(value: int) -> np.uint64:
    return np.uint64(0x0101010101010101 * value)


def words(runs: Array) -> Array:
    return np.ascontiguousarray(runs).reshape(-1).view(np.uint64)


def octets(runs: Array) -> Array:
    """The bytes of a field, with a row for each block."""
    return runs.copy().reshape(len(runs), -1).view(np.uint8)


def spread(runs: Array, width: int) -> Array:
    """Each run of 8 or more bytes becomes one run for each of its fields of `width` bits, lowest first."""
    whole, mask = words(runs), each_byte(2**width - 1)
    fields = [(whole >> np.uint64(shift) & mask).view(runs.dtype) for shift in range(0, 8, width)]
    return words(np.stack(fields, axis=1))


def split(numbers: Array, width: int, count: int) -> Array:
    """Each number's lowest `count` fields of `width` bits, as bytes along a new last axis."""
    fields = [(numbers >> index * width).astype(np.uint8) for index in range(count)]
    return np.stack(fields, axis=-1) & np.uint8(2**width - 1)


def join(fields: Array, width: int) -> Array:
    """Neighbouring fields of `width` bits -> bytes"""
    joined, *others = fields.reshape(-1, 8 // width).T
    for index, field in enumerate(others, 1):
        joined = joined | field << index * width
    result: Array = joined
    return result
