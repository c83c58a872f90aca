"""Writes the prefix cache's blocks and snapshots to disk, on a thread of its own.

It copies nothing ahead and holds no block, so it never delays a step. It reads a block where it lies, and drops the
file if the pool has handed that block out again meanwhile.
"""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import filelock

from octavo.common.logs import logger
from octavo.scheduler.cache.entries import CacheEntries, Entry
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.sequence import Sequence

# Each row counts as this much older than the one before, so that a prefix is evicted from its end.
_ROW_NANOSECONDS = 1000
_CLOSING_SECONDS = 10.0
_THREAD_NAME = "octavo-prefix-cache"


class _Write(NamedTuple):
    entry: Entry
    time_ns: int
    # If not, a file that is there is only marked as used. What had to be computed may have a damaged one.
    is_computed: bool
    block_id: int = 0
    generation: int = 0
    draft_count: int = 0


class Saver:
    def __init__(self, entries: CacheEntries, storage: Storage, block_size: int) -> None:
        self._entries = entries
        self._files, self._memory = storage
        self._block_size = block_size
        self._start_times: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        # Their step may not have run yet.
        self._noted: list[_Write] = []
        # By column and block, so it cannot outgrow the cache. Both threads use it, each with single calls.
        self._queue: OrderedDict[tuple[int, int], _Write] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)
        self._is_woken = self._has_warned = False
        self._clears_asked = self._clears_done = 0
        self._deadline = math.inf

    @property
    def is_clearing(self) -> bool:
        return self._clears_done < self._clears_asked

    def note(self, sequence: Sequence, columns: range, rows: range, is_computed: bool) -> None:
        """The cache manager's listener."""
        start = self._start_times.setdefault(sequence, time.time_ns())
        for row, block_hash in zip(rows, sequence.block_hashes(rows.start, rows.stop, self._block_size), strict=True):
            time_ns = start - row * _ROW_NANOSECONDS
            self._noted += [_Write(Entry(column, block_hash), time_ns, is_computed) for column in columns]

    def submit(self) -> None:
        """No step may be in flight. What is in the prefix cache then has been written, and by no step that failed."""
        noted, self._noted = self._noted, []
        for entry, time_ns, is_computed, *_ in noted:
            if (block_id := self._entries.find(entry)) is not None:
                earlier = self._queue.get((entry.column, block_id))
                self._queue[entry.column, block_id] = _Write(
                    entry,
                    time_ns,
                    is_computed or (earlier is not None and earlier.entry == entry and earlier.is_computed),
                    block_id,
                    self._entries.pools[entry.column].generations[block_id],
                    self._entries.count_drafts(entry, block_id),
                )
        if noted:
            self._wake()

    def discard_noted(self) -> None:
        self._noted = []

    def clear(self) -> None:
        """Remove the model's entries, before anything else is written."""
        self.discard_noted()
        self._queue.clear()
        self._clears_asked += 1
        self._wake()

    def close(self) -> None:
        """Write what is queued, and end the thread."""
        # A finaliser may run on a saver's thread, which can wait neither for itself nor for the lock that it holds.
        can_wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        self._deadline = time.monotonic() + _CLOSING_SECONDS if can_wait else -math.inf
        self._thread.shutdown(wait=can_wait)
        if can_wait:
            self._drain()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            # It refuses work once the interpreter exits, and `close` then does the rest.
            with suppress(RuntimeError):
                self._thread.submit(self._drain)

    def _drain(self) -> None:
        self._is_woken = False
        while True:
            try:
                if self.is_clearing:
                    self._remove_all()
                elif time.monotonic() > self._deadline or not self._write_next():
                    return
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("cannot save to the prefix cache in %s: %s", self._files.folder.path, error)
                if isinstance(error, filelock.Timeout):
                    # Another engine is stuck. The queue waits for the next call.
                    return
            except Exception:
                logger.exception("Saving to the prefix cache failed.")
                return

    def _remove_all(self) -> None:
        asked = self._clears_asked
        try:
            self._files.remove_all()
        finally:
            self._clears_done = asked

    def _write_next(self) -> bool:
        """False if there is nothing more to do."""
        try:
            _, write = self._queue.popitem(last=False)
        except KeyError:
            return False
        entry, block_id = write.entry, write.block_id

        def is_intact() -> bool:
            return self._entries.pools[entry.column].generations[block_id] == write.generation

        if (write.is_computed or not self._files.touch(entry.key, write.time_ns)) and is_intact():
            pieces = self._memory.view(entry.column, block_id)
            self._files.write(entry.key, pieces, write.draft_count, write.time_ns, is_intact)
        return True
