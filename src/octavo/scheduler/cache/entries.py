"""Blocks and snapshots under one kind of name, for what moves them between the prefix cache and another place."""

from __future__ import annotations

from typing import NamedTuple

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.cache.prefix_index import PrefixIndex
from octavo.scheduler.cache.states import StateCache
from octavo.scheduler.sequence import Sequence


class Entry(NamedTuple):
    # A cache group. The one after the last stands for the states.
    column: int
    # Of the tokens up to the block's end, or up to the snapshot.
    block_hash: bytes

    @property
    def key(self) -> bytes:
        return b"%b%d" % (self.block_hash, self.column)


class CacheEntries:
    def __init__(self, layout: CacheLayout, index: PrefixIndex, states: StateCache | None) -> None:
        self._layout = layout
        self._index = index
        self._states = states
        self._width = len(layout.groups)
        # For each column.
        self.pools: list[BlockPool] = [*index.pools, *([states.pool] if states else [])]

    def find(self, entry: Entry) -> int | None:
        """Its block or its slot, if the prefix cache has it."""
        return self.pools[entry.column].find(self._pool_key(entry))

    def count_drafts(self, entry: Entry, block_id: int) -> int:
        """The accepted draft tokens that are a part of a snapshot."""
        return self._states.count_accepted(block_id) if self._states and entry.column == self._width else 0

    def publish(self, entry: Entry, block_id: int, draft_count: int) -> None:
        """For a block or a slot that the caller holds, and has filled."""
        if self._states and entry.column == self._width:
            self._states.publish_snapshot(block_id, entry.block_hash, draft_count)
        else:
            self.pools[entry.column].publish(block_id, self._pool_key(entry))

    def list_needed(self, sequence: Sequence, token_count: int) -> list[Entry]:
        """What a hit of that many tokens is made of, from the first row to the last."""
        size = self._layout.block_size
        hashes = sequence.block_hashes(0, token_count // size, size)
        firsts = [group.first_block(token_count, size) for group in self._layout.groups]
        firsts += [len(hashes) - 1] if self._states else []
        return [
            Entry(column, block_hash)
            for row, block_hash in enumerate(hashes)
            for column, first in enumerate(firsts)
            if row >= first
        ]

    def _pool_key(self, entry: Entry) -> bytes:
        return entry.block_hash + (self._index.suffixes[entry.column] if entry.column < self._width else b"")
