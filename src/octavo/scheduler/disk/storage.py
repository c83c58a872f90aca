"""What an executor provides so that its cache can be kept on disk."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from octavo.scheduler.disk.entry_files import EntryFiles


class CacheMemory(Protocol):
    """The cache's bytes. A column is a cache group, and the one after the last group is the states."""

    def view(self, column: int, block_id: int) -> list[memoryview]:
        """A block or a slot in each of the column's layers, with no copy. Any thread may call this."""

    def mark_replaced(self, column: int, block_id: int, draft_count: int) -> None:
        """Comes after a write through `view`. A slot now has that many draft tokens beside its state."""

    def close(self) -> None:
        """Let go of the memory."""


class Storage(NamedTuple):
    files: EntryFiles
    memory: CacheMemory
