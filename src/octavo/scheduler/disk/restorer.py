"""Reads a waiting sequence's prefix from disk into the prefix cache, where the scheduler then finds it as usual."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from octavo.scheduler.cache.entries import Entry
from octavo.scheduler.cache.manager import CacheManager
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.sequence import Sequence

# Running sequences take a step, and commands are heard, after each slice of reading.
_SLICE_SECONDS = 0.1
# Each slice looks the prefix up again. For a very long one, it reads this many times as long as that takes.
_READING_PER_LOOKUP = 4


@dataclass(frozen=True)
class _StoredColumn:
    """The block hashes that have a file in one column."""

    column: int
    is_stored: Callable[[Entry], bool]

    def __contains__(self, block_hash: object) -> bool:
        return isinstance(block_hash, bytes) and self.is_stored(Entry(self.column, block_hash))


class Restorer:
    """It holds no block between slices, so an abort or a reset needs nothing from it."""

    def __init__(self, cache: CacheManager, storage: Storage, is_clearing: Callable[[], bool]) -> None:
        self._cache = cache
        self._entries = cache.entries
        self._files, self._memory = storage
        self._is_clearing = is_clearing
        self._wanted: Sequence | None = None
        # Of the wanted sequence's entries.
        self._unreadable: set[Entry] = set()
        # The sequences that have had their turn, each with its count of preemptions then.
        self._served: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def is_ready(self, sequence: Sequence, running: Iterable[Sequence], spare_tokens: int) -> bool:
        """A start condition. It is false while the disk has more of the sequence than memory has."""
        if sequence is self._wanted:
            return False
        if self._served.get(sequence) == sequence.preemption_count or not self._list_better_hit(sequence):
            return True
        self._wanted = self._wanted or sequence
        return False

    def read_slice(self) -> None:
        """No step may be in flight."""
        if (sequence := self._wanted) is None:
            return
        started = time.perf_counter()
        needed = [] if sequence.is_finished else self._list_better_hit(sequence)
        if needed:
            now = time.perf_counter()
            if not self._read(needed, now + max(_SLICE_SECONDS, _READING_PER_LOOKUP * (now - started))):
                return
            self._served[sequence] = sequence.preemption_count
        self._wanted = None
        self._unreadable.clear()

    def _list_better_hit(self, sequence: Sequence) -> list[Entry]:
        """The entries of the longest hit, if it needs the disk. Empty too while the sequence's blocks would not fit."""
        in_memory = self._cache.find_cached(sequence)
        if self._is_clearing() or not self._cache.can_start(sequence, in_memory):
            return []
        columns = range(len(self._entries.pools))
        stored: list[Container[bytes]] = [_StoredColumn(column, self._is_stored) for column in columns]
        token_count = self._cache.find_cached(sequence, stored).token_count
        return self._entries.list_needed(sequence, token_count) if token_count > in_memory.token_count else []

    def _is_stored(self, entry: Entry) -> bool:
        return entry not in self._unreadable and self._files.has(entry.key)

    def _read(self, needed: list[Entry], deadline: float) -> bool:
        """False if the prefix must be looked up again: the time is up, or a file could not be read."""
        pools = self._entries.pools
        # What memory has already is held too, so that the rest does not evict it.
        held = {entry: block_id for entry in needed if (block_id := self._entries.find(entry)) is not None}
        for entry, block_id in held.items():
            pools[entry.column].share([block_id])
        try:
            for count, entry in enumerate([entry for entry in needed if entry not in held]):
                if not pools[entry.column].free_count:
                    break
                if count and time.perf_counter() > deadline:
                    return False
                [held[entry]] = pools[entry.column].allocate(1)
                if not self._fill(entry, held[entry]):
                    self._unreadable.add(entry)
                    return False
            return True
        finally:
            for entry in reversed(needed):
                if entry in held:
                    pools[entry.column].free([held[entry]])

    def _fill(self, entry: Entry, block_id: int) -> bool:
        pieces = self._memory.view(entry.column, block_id)
        draft_count = self._files.read(entry.key, pieces)
        self._memory.mark_replaced(entry.column, block_id, draft_count or 0)
        if draft_count is None:
            # The kernels may read the unused part of a block, so it must hold only what they could have written.
            for piece in pieces:
                piece[:] = bytes(len(piece))
            return False
        self._entries.publish(entry, block_id, draft_count)
        return True
