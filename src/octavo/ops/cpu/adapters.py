"""Hands adapters to the native linear ops, which read them as they run."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from octavo.lora.adapter import LowRank
from octavo.ops.cpu import _native
from octavo.ops.interface import AdapterRows, Integers, Updates


class NativeUpdates(Updates):
    def __init__(
        self, context: _native.Context, native: _native.Updates, arenas: dict[int, _native.Arena], *, is_float16: bool
    ) -> None:
        self._arenas = arenas
        self._is_float16 = is_float16
        self._context = context
        self.native = native

    def load(self, slot: int, update: LowRank | None) -> None:
        if update is None:
            self.native.clear(self._context, slot)
        elif self._is_float16:
            (down, down_scale), (up, up_scale) = map(_to_float16, update)
            self.native.load_float16(self._context, self._arenas[slot], slot, down, up, down_scale * up_scale)
        else:
            self.native.load(
                self._context,
                self._arenas[slot],
                slot,
                np.ascontiguousarray(update.down),
                np.ascontiguousarray(update.up),
                1.0,
            )


class NativeAdapterRows(AdapterRows):
    def __init__(self, context: _native.Context, slot_count: int, *, is_float16: bool) -> None:
        self._is_float16 = is_float16
        self._context = context
        self._native = _native.AdapterRows(slot_count)
        # Huge pages, for a tenth of a step. An arena is given back only whole, so each adapter has its own.
        self._arenas: dict[int, _native.Arena] = defaultdict(_native.Arena)

    def renew(self, slot: int) -> None:
        self._arenas.pop(slot, None)

    def assign(self, slots: Integers | None) -> None:
        self._native.assign(self._context, np.empty(0, np.int32) if slots is None else slots)

    def updates(self, outputs: int, inputs: int) -> NativeUpdates:
        return NativeUpdates(
            self._context, _native.Updates(self._native, outputs, inputs), self._arenas, is_float16=self._is_float16
        )


def _to_float16(values: NDArray[np.float32]) -> tuple[NDArray[np.uint16], float]:
    """The bits, and their scale: a power of two that puts the largest value near the top of the type's range."""
    exponent = math.frexp(float(np.abs(values).max()))[1] - 15
    return np.ldexp(values, -exponent).astype(np.float16, order="C").view(np.uint16), 2.0**exponent
