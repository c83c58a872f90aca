"""Low-rank updates, one adapter's rows at a time."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from octavo.lora.adapter import LowRank
from octavo.ops.interface import AdapterRows, Integers, Updates


class ReferenceAdapterRows(AdapterRows):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.by_slot: dict[int, Tensor] = {}

    def assign(self, slots: Integers | None) -> None:
        used = [] if slots is None else np.unique(slots[slots >= 0]).tolist()
        self.by_slot = {slot: torch.from_numpy(np.flatnonzero(slots == slot)).to(self.device) for slot in used}

    def updates(self, outputs: int, inputs: int) -> ReferenceUpdates:
        return ReferenceUpdates(self)


class ReferenceUpdates(Updates):
    def __init__(self, rows: ReferenceAdapterRows) -> None:
        self._rows = rows
        self._halves: dict[int, list[Tensor]] = {}

    def load(self, slot: int, update: LowRank | None) -> None:
        self._halves.pop(slot, None)
        if update is not None:
            self._halves[slot] = [torch.tensor(half, device=self._rows.device) for half in update]

    def add_to(self, product: Tensor, x: Tensor) -> None:
        for slot, rows in self._rows.by_slot.items():
            if slot in self._halves:
                down, up = self._halves[slot]
                product[rows] += x[rows].float() @ down.T @ up.T
