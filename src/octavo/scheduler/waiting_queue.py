"""The sequences that wait, most urgent first."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

from octavo.scheduler.sequence import Sequence


class _RankedSet:
    """A removed sequence leaves its entry in the heap, to be passed over or swept out. So a rank may only improve."""

    __slots__ = ("_ranks", "_sequences")

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._ranks: list[tuple[int, int, int]] = []

    def __len__(self) -> int:
        return len(self._sequences)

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


class WaitingQueue:
    """Kept by call, so that a call of thousands is passed over as quickly as a call of one."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._calls: dict[int, _RankedSet] = {}
        # The first of each call.
        self._firsts = _RankedSet()

    def __len__(self) -> int:
        return len(self._sequences)

    def get(self, sequence_id: int) -> Sequence | None:
        return self._sequences.get(sequence_id)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.sequence_id] = sequence
        call = self._calls.setdefault(sequence.call_turn, _RankedSet())
        if call and sequence.rank < call.first().rank:
            self._firsts.discard(call.first())
        call.add(sequence)
        if call.first() is sequence:
            self._firsts.add(sequence)

    def first(self) -> Sequence:
        return self._firsts.first()

    def first_of_next_call(self, running_counts: Mapping[int, int] | None = None) -> Sequence | None:
        """The first of another call than `first()`'s: by priority, then by how few that call runs, then by rank."""
        counts = running_counts or {}
        firsts: list[Sequence] = []
        # None after a call that runs nothing can be chosen before it.
        while self._firsts and (len(firsts) < 2 or firsts[-1].call_turn in counts):
            firsts.append(self._firsts.first())
            self._firsts.discard(firsts[-1])
        for sequence in firsts:
            self._firsts.add(sequence)
        return min(firsts[1:], key=lambda other: (other.rank[0], counts.get(other.call_turn, 0)), default=None)

    def discard(self, sequence: Sequence) -> None:
        if self._sequences.pop(sequence.sequence_id, None) is None:
            return
        call = self._calls[sequence.call_turn]
        was_first = call.first() is sequence
        call.discard(sequence)
        self._firsts.discard(sequence)
        if not call:
            del self._calls[sequence.call_turn]
        elif was_first:
            self._firsts.add(call.first())
