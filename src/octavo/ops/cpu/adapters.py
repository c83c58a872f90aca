"""Hands adapters to the native linear ops, which read them as they run."""

from __future__ import annotations

import numpy as np

from octavo.adapters import LowRank
from octavo.ops.cpu import _native
from octavo.ops.interface import AdapterRows, Integers, Updates


class NativeUpdates(Updates):
    def __init__(self, context: _native.Context, native: _native.Updates) -> None:
        self._context = context
        self.native = native

    def load(self, slot: int, update: LowRank | None) -> None:
        if update is None:
            self.native.clear(self._context, slot)
        else:
            self.native.load(self._context, slot, np.ascontiguousarray(update.down), np.ascontiguousarray(update.up))


class NativeAdapterRows(AdapterRows):
    def __init__(self, context: _native.Context, slot_count: int) -> None:
        self._context = context
        self._native = _native.AdapterRows(slot_count)

    def assign(self, slots: Integers | None) -> None:
        self._native.assign(self._context, np.empty(0, np.int32) if slots is None else slots)

    def updates(self, outputs: int, inputs: int) -> NativeUpdates:
        return NativeUpdates(self._context, _native.Updates(self._native, outputs, inputs))
