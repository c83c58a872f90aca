"""The sequences that wait, most urgent first."""

from __future__ import annotations

import heapq

from octavo.engine.sequence import Sequence


class WaitingQueue:
    """A removed sequence leaves its entry in the heap, to be passed over or swept out later."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._ranks: list[tuple[int, int, int]] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def get(self, sequence_id: int) -> Sequence | None:
        return self._sequences.get(sequence_id)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.sequence_id] = sequence
        heapq.heappush(self._ranks, sequence.rank)

    def first(self) -> Sequence:
        while self._ranks[0][-1] not in self._sequences:
            heapq.heappop(self._ranks)
        return self._sequences[self._ranks[0][-1]]

    def discard(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.sequence_id, None)
        if len(self._ranks) > 2 * len(self._sequences):
            self._ranks = sorted(waiting.rank for waiting in self._sequences.values())
