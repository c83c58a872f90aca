"""Finds the longest prefix of a prompt from which every cache group can go on."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, TypeAlias

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK

# A row of the block table and the block size -> the hash of the tokens up to that row's end.
HashOf: TypeAlias = Callable[[int, int], bytes]


class PrefixHit(NamedTuple):
    token_count: int
    # The rows that those tokens add to a block table.
    block_ids: array[int]
    # The tokens that the first group has. The hit is shorter where a window or a snapshot is missing.
    matched_count: int = 0


NO_HIT = PrefixHit(0, array("i"))


class PrefixIndex:
    """Full attention needs all the blocks of a prefix, and a window needs its last few."""

    def __init__(self, pools: list[BlockPool], layout: CacheLayout) -> None:
        """`pools` has the pool of each group."""
        self.pools = pools
        self._groups = layout.groups
        self._block_size = layout.block_size
        # The same tokens have another block in each group, so a key is their hash and the group's suffix.
        self.suffixes = [b"%d" % column if column else b"" for column in range(len(layout.groups))]

    def publish(self, sequence: Sequence, rows: range) -> None:
        hashes, width = sequence.block_hashes(rows.start, rows.stop, self._block_size), len(self._groups)
        for column, (pool, suffix) in enumerate(zip(self.pools, self.suffixes, strict=True)):
            block_ids = sequence.block_ids[rows.start * width + column :: width]
            for block_id, block_hash in zip(block_ids, hashes, strict=False):
                if block_id != NO_BLOCK:
                    pool.publish(block_id, block_hash + suffix)

    def take_cached(self, table: array[int], hashes: list[bytes], column: int, rows: Iterable[int]) -> None:
        """Put the cached blocks of those rows into `table`, where the sequence holds none or only a second copy."""
        pool, suffix, width = self.pools[column], self.suffixes[column], len(self._groups)
        for row in rows:
            key, own = hashes[row] + suffix, table[row * width + column]
            cached = pool.find(key)
            if cached is None:
                if own != NO_BLOCK:
                    pool.publish(own, key)
            elif cached != own:
                pool.share([cached])
                if own != NO_BLOCK:
                    pool.free([own])
                table[row * width + column] = cached

    def find(
        self, hash_of: HashOf, start: int, end: int, restrict: Callable[[int], int], expected: list[Container[bytes]]
    ) -> PrefixHit:
        """The longest hit in the rows from `start` to `end`, for a sequence that has its own rows before them.

        `restrict` gives the last row, up to a given one, at which a hit may end for any other reason. Blocks with their
        group's `expected` hashes count as cached, and have no id in the result.
        """
        width = len(self._groups)
        found: list[list[int]] = [[]] * width
        column = agreeing = matched_count = 0
        # Whatever shortens the hit moves the groups' windows, so they are asked again.
        while agreeing <= width:
            if column == width:
                own_end = restrict(end)
            else:
                own_end, found[column] = self._find_in_group(column, hash_of, start, end, expected[column])
            matched_count = matched_count or max(0, own_end - start) * self._block_size
            if own_end <= start:
                return NO_HIT._replace(matched_count=matched_count) if matched_count else NO_HIT
            agreeing = agreeing + 1 if own_end == end else int(column < width)
            end, column = own_end, (column + 1) % (width + 1)
        rows = array("i", [NO_BLOCK]) * ((end - start) * width)
        for column, block_ids in enumerate(found):
            if block_ids:
                rows[len(rows) - len(block_ids) * width + column :: width] = array("i", block_ids)
        return PrefixHit((end - start) * self._block_size, rows, matched_count)

    def _find_in_group(
        self, column: int, hash_of: HashOf, start: int, end: int, expected: Container[bytes]
    ) -> tuple[int, list[int]]:
        """The last row up to `end` from which this group can go on, and the blocks that it then needs."""
        group, suffix, size = self._groups[column], self.suffixes[column], self._block_size
        find = self.pools[column].find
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
