"""The running sequences, most urgent first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from octavo.scheduler.sequence import Sequence


class RunningSet:
    def __init__(self) -> None:
        # In order of rank.
        self.by_id: dict[int, Sequence] = {}
        self.counts_by_call: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.by_id)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self.by_id.values())

    def __reversed__(self) -> Iterator[Sequence]:
        return reversed(self.by_id.values())

    def add(self, sequence: Sequence) -> None:
        last = next(reversed(self), sequence)
        self.by_id[sequence.sequence_id] = sequence
        self.counts_by_call[sequence.call_turn] += 1
        if sequence.rank < last.rank:
            self.by_id = dict(sorted(self.by_id.items(), key=lambda entry: entry[1].rank))

    def discard(self, sequence: Sequence) -> None:
        if self.by_id.pop(sequence.sequence_id, None) is not None:
            self.counts_by_call[sequence.call_turn] -= 1
            if not self.counts_by_call[sequence.call_turn]:
                del self.counts_by_call[sequence.call_turn]
