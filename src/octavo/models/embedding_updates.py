"""What adapters add to the embeddings of a step's tokens."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.lora.adapter import LowRank
from octavo.ops.interface import Integers, Ops, Projection, Value
from octavo.weights.forms import FloatWeight


class EmbeddingUpdates:
    """The first half of an update is a table, which is read on the host. The second half is a product like any other.

    This runs before the step's program, and only if a token needs it. Every rank computes all of it.
    """

    def __init__(self, ops: Ops, slot_count: int, max_rank: int, dtype: torch.dtype, width: int, scale: float) -> None:
        self._ops = ops
        self._max_rank = max_rank
        self._scale = scale
        self._rows = ops.adapter_rows(slot_count, max_rank, dtype, in_graphs=False)
        self._updates = self._rows.updates(width, max_rank)
        # Only a linear layer takes updates, so they get one that gives nothing of its own.
        zeros = ops.matrix(FloatWeight(torch.zeros(width, max_rank)))
        self._project = ops.program(ops.linear([Projection(zeros, updates=self._updates)]), 1)
        # By slot: [rank, vocabulary].
        self._tables: dict[int, NDArray[np.float32]] = {}

    def load(self, slot: int, update: LowRank | None) -> None:
        self._tables.pop(slot, None)
        self._rows.renew(slot)
        if update is None:
            self._updates.load(slot, None)
        else:
            identity = np.eye(len(update.down), self._max_rank, dtype=np.float32)
            self._updates.load(slot, LowRank(identity, update.up * self._scale))
            self._tables[slot] = update.down

    def compute(self, token_ids: Integers, slots: Integers | None) -> Value | None:
        """[tokens, hidden]. None if no token's adapter changes the embeddings."""
        if slots is None or not self._tables or not np.isin(slots, list(self._tables)).any():
            return None
        narrow = np.zeros((len(token_ids), self._max_rank), np.float32)
        for slot, table in self._tables.items():
            own = slots == slot
            narrow[own, : len(table)] = table[:, token_ids[own]].T
        self._rows.assign(slots)
        return self._project(self._ops.from_tensor(torch.from_numpy(narrow)))
