"""Whether a waiting sequence can start beside those that run."""

from __future__ import annotations

from collections.abc import Iterable

from octavo.scheduler.cache.block_tables import BlockTables
from octavo.scheduler.gates import Gate
from octavo.scheduler.running_set import RunningSet
from octavo.scheduler.sequence import Sequence


class Capacity:
    def __init__(self, running: RunningSet, place_count: int, tables: BlockTables, gates: Iterable[Gate]) -> None:
        self._running = running
        self._place_count = place_count
        self._tables = tables
        self._gates = list(gates)

    @property
    def has_place(self) -> bool:
        return len(self._running) < self._place_count

    def has_blocks(self, sequence: Sequence, cached: list[int]) -> bool:
        """Starting on a prompt that does not fit whole would only lead to its preemption."""
        pool = self._tables.pool
        return self._tables.count_blocks(len(sequence.token_ids)) - sum(map(pool.is_held, cached)) <= pool.free_count

    def fits(self, sequence: Sequence) -> bool:
        return self.has_place and self.has_blocks(sequence, self._tables.find_cached(sequence))

    def passes_gates(self, sequence: Sequence, spare_tokens: int) -> bool:
        return all(gate(sequence, self._running, spare_tokens) for gate in self._gates)

    def admits(self, sequence: Sequence, spare_tokens: int) -> bool:
        return self.fits(sequence) and self.passes_gates(sequence, spare_tokens)
