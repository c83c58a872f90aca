"""Finds the longest prefix of a prompt from which every cache group can go on."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Container
from typing import NamedTuple, TypeAlias

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK

# A row of the block table and the block size -> the hash of the tokens up to that row's end.
_HashOf: TypeAlias = Callable[[int, int], bytes]


class PrefixHit(NamedTuple):
    token_count: int
    # The rows that those tokens add to a block table.
    block_ids: array[int]


NO_HIT = PrefixHit(0, array("i"))


class PrefixIndex:
    """Full attention needs all the blocks of a prefix, a window needs its last few, and a state needs one snapshot."""

    def __init__(self, pool: BlockPool, layout: CacheLayout) -> None:
        self._pool = pool
        self._groups = layout.groups
        self._block_size = layout.block_size
        # The same tokens have another block in each group, so a key is their hash and the group's suffix.
        self._suffixes = [b"%d" % column if column else b"" for column in range(len(layout.groups))]

    def publish(self, sequence: Sequence, rows: range, columns: list[int]) -> None:
        hashes, width = sequence.block_hashes(rows.start, rows.stop, self._block_size), len(self._groups)
        for column in columns:
            block_ids, suffix = sequence.block_ids[rows.start * width + column :: width], self._suffixes[column]
            for block_id, block_hash in zip(block_ids, hashes, strict=False):
                if block_id != NO_BLOCK:
                    self._pool.publish(block_id, block_hash + suffix)

    def share_freed(self, sequence: Sequence) -> array[int]:
        """The sequence's table, with a new reference to each of its cached blocks that it no longer holds."""
        table, width = sequence.block_ids[:], len(self._groups)
        for row, block_hash in enumerate(sequence.block_hashes(0, sequence.published_count, self._block_size)):
            for entry, suffix in enumerate(self._suffixes, row * width):
                if table[entry] == NO_BLOCK and (block_id := self._pool.find(block_hash + suffix)) is not None:
                    self._pool.share([block_id])
                    table[entry] = block_id
        return table

    def find(self, hash_of: _HashOf, start: int, end: int, expected: Container[bytes] = ()) -> PrefixHit:
        """The longest hit in the rows from `start` to `end`, for a sequence that has its own rows before them.

        Blocks with the `expected` hashes count as cached, and have no id in the result.
        """
        width = len(self._groups)
        found: list[list[int]] = [[]] * width
        column = agreeing = 0
        # A group that shortens the hit moves the other groups' windows, so they are asked again.
        while agreeing < width:
            own_end, found[column] = self._find_in_group(column, hash_of, start, end, expected)
            if own_end <= start:
                return NO_HIT
            agreeing = agreeing + 1 if own_end == end else 1
            end, column = own_end, (column + 1) % width
        rows = array("i", [NO_BLOCK]) * ((end - start) * width)
        for column, block_ids in enumerate(found):
            if block_ids:
                rows[len(rows) - len(block_ids) * width + column :: width] = array("i", block_ids)
        return PrefixHit((end - start) * self._block_size, rows)

    def _find_in_group(
        self, column: int, hash_of: _HashOf, start: int, end: int, expected: Container[bytes]
    ) -> tuple[int, list[int]]:
        """The last row up to `end` from which this group can go on, and the blocks that it then needs."""
        group, suffix, size, find = self._groups[column], self._suffixes[column], self._block_size, self._pool.find
        while True:
            first = max(start, group.first_block(end * size, size))
            block_ids = []
            for row in range(first, end):
                block_hash = hash_of(row, size)
                block_id = find(block_hash + suffix)
                if block_id is None and block_hash not in expected:
                    break
                block_ids.append(NO_BLOCK if block_id is None else block_id)
            found_end = first + len(block_ids)
            if found_end == end or first == start:
                return found_end, block_ids
            end = found_end
