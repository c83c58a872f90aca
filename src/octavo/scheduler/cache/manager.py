"""The cache manager. It gives sequences their blocks in every cache group, and takes them back.

A sequence has one block table for all groups. It has a row for each `block_size` tokens and a column for each group,
and is stored row by row. An entry is `NO_BLOCK` where the group keeps nothing.
"""

from __future__ import annotations

from array import array
from collections.abc import Container, Mapping

from octavo.config.cache_layout import CacheGroup, CacheLayout, FullAttention, RecurrentState
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.cache.invalid_blocks import trace_invalid_blocks
from octavo.scheduler.cache.prefix_index import NO_HIT, PrefixHit, PrefixIndex
from octavo.scheduler.cache.states import StateBlocks
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK, Step


class CacheManager:
    def __init__(self, pool: BlockPool, layout: CacheLayout, caches_prefixes: bool) -> None:
        self.layout = layout
        self.caches_prefixes = caches_prefixes
        # Prompt tokens that were found in the prefix cache, since the start.
        self.hit_count = 0
        self._pool = pool
        self._block_size = layout.block_size
        self._width = len(layout.groups)
        self._index = PrefixIndex(pool, layout)
        columns: dict[CacheGroup, list[int]] = {}
        for column, group in enumerate(layout.groups):
            columns.setdefault(group, []).append(column)
        # The columns of the groups that leave blocks behind as a sequence goes on.
        self._sliding = {group: own for group, own in columns.items() if group != FullAttention()}
        self.frees_early = bool(self._sliding)
        state_columns = columns.get(RecurrentState(), [])
        self._token_columns = [column for column in range(self._width) if column not in state_columns]
        self._states = None
        if state_columns:
            self._states = StateBlocks(pool, self._index, layout, state_columns, caches_prefixes)

    def find_cached(self, sequence: Sequence) -> PrefixHit:
        """The cached tokens that would follow the sequence's own blocks."""
        if not self.caches_prefixes or sequence.is_scoring_prompt:
            return NO_HIT
        size = self._block_size
        # The last token is always computed, for its logits.
        return self._index.find(sequence.block_hash, sequence.slot_count // size, (len(sequence.token_ids) - 1) // size)

    def count_cached(self, hashes: list[bytes], expected: Container[bytes]) -> int:
        """The cached tokens of a prompt with these block hashes, once the `expected` blocks have been computed."""
        return self._index.find(lambda row, _: hashes[row], 0, len(hashes), expected).token_count

    def can_start(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether its whole prompt fits. Starting one that does not would only lead to its preemption."""
        needed = self.layout.count_pool_blocks(len(sequence.token_ids))
        return needed - sum(map(self._pool.is_held, hit.block_ids)) <= self._pool.free_count

    def adopt(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Skip the tokens that `find_cached` found. The sequence's own blocks must be full."""
        if not hit.token_count:
            return
        self._publish(sequence)
        self._pool.share(self._without_gaps(hit.block_ids))
        sequence.block_ids = sequence.block_ids + hit.block_ids
        sequence.computed_count = sequence.slot_count = sequence.slot_count + hit.token_count
        sequence.published_count = sequence.slot_count // self._block_size
        if not sequence.preemption_count and len(sequence.token_ids) == len(sequence.inputs.prompt_token_ids):
            sequence.cached_token_count += hit.token_count
            self.hit_count += hit.token_count
        if self._states is not None:
            self._states.adopt(sequence)
        if self.frees_early and not sequence.steps_in_flight:
            self.free_before(sequence, sequence.computed_count)

    def limit_chunk(self, sequence: Sequence, count: int) -> int:
        """How many of the next `count` prompt tokens one chunk should take."""
        return count if self._states is None else self._states.limit_chunk(sequence, count)

    def count_missing(self, sequence: Sequence, end: int) -> int:
        """How many free blocks `allocate` would take."""
        count = 0 if self._states is None else self._states.count_missing(sequence)
        if end > sequence.slot_count:
            count += self._count_new_rows(sequence, end) * len(self._token_columns)
        return count

    def allocate(self, sequence: Sequence, end: int, step: Step) -> None:
        """Get the blocks for a chunk of `step` that ends at `end`, and enter the full ones in the prefix cache."""
        if end > sequence.slot_count:
            self._grow(sequence, end)
        if self._states is not None:
            step.copies += self._states.advance(sequence, end)
        sequence.computed_count = end
        self._publish(sequence)
        if self._states is None:
            next_full = (
                (sequence.published_count + 1) * self._block_size if self.caches_prefixes else sequence.max_length
            )
            sequence.allocated_end = min(sequence.slot_count, next_full - 1)

    def allocate_lookahead(self, sequence: Sequence, end: int, running_count: int) -> None:
        """Get slots for draft tokens up to `end`, if that leaves each running sequence blocks for its next token."""
        if end > sequence.slot_count:
            row_count = self._count_new_rows(sequence, end) + running_count
            if row_count * len(self._token_columns) <= self._pool.free_count:
                self._grow(sequence, end)

    def free_before(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that no token from `position` on reads. Those in the prefix cache stay until evicted.

        No step in flight, and no later one, may compute an earlier token of this sequence.
        """
        size, width = self._block_size, self._width
        for group, columns in self._sliding.items():
            rows = range(group.first_block(sequence.freed_before, size), group.first_block(position, size))
            if not rows:
                continue
            self._publish(sequence)
            table = sequence.block_ids = sequence.block_ids[:]
            # Accepted draft tokens take a sequence past the row of its state.
            kept_row = sequence.state_row if isinstance(group, RecurrentState) else None
            entries = [row * width + column for row in rows if row != kept_row for column in columns]
            self._pool.free([table[entry] for entry in entries if table[entry] != NO_BLOCK])
            for entry in entries:
                table[entry] = NO_BLOCK
        sequence.freed_before = position

    def free(self, sequence: Sequence) -> None:
        # A block whose last token was a placeholder could not be published when it was scheduled.
        self._publish(sequence)
        # Blocks that were freed on the way would be evicted first, though a prefix is likelier to be shared than what
        # follows it. Freeing them again with the rest puts the sequence's tail first.
        table = self._index.share_freed(sequence) if self.frees_early else sequence.block_ids
        self._pool.free(self._without_gaps(table))
        sequence.forget_blocks()

    def invalidate(self, holders: Mapping[int, Sequence], invalid_from: Mapping[int, int]) -> list[Sequence]:
        """Withdraw each named sequence's blocks from that position on. Returns the sequences that rely on them."""
        first_invalid = {key: position // self._block_size * self._width for key, position in invalid_from.items()}
        invalid, dependents = trace_invalid_blocks(holders, first_invalid)
        self._pool.withdraw(invalid)
        for sequence in dependents:
            # This leaves it nothing to publish when its blocks are freed.
            sequence.computed_count = 0
        return dependents

    def _without_gaps(self, table: array[int]) -> array[int]:
        return array("i", [block_id for block_id in table if block_id != NO_BLOCK]) if self.frees_early else table

    def _count_new_rows(self, sequence: Sequence, end: int) -> int:
        return -(-(end - sequence.slot_count) // self._block_size)

    def _grow(self, sequence: Sequence, end: int) -> None:
        row_count, columns = self._count_new_rows(sequence, end), self._token_columns
        rows = array("i", self._pool.allocate(row_count * len(columns)))
        if self._states is not None:
            block_ids, rows = rows, array("i", [NO_BLOCK]) * (row_count * self._width)
            for index, column in enumerate(columns):
                rows[column :: self._width] = block_ids[index :: len(columns)]
        sequence.block_ids = sequence.block_ids + rows
        sequence.slot_count += row_count * self._block_size

    def _publish(self, sequence: Sequence) -> None:
        """Enter full blocks in the prefix cache. Steps run in order, so they are written before any is read."""
        if not self.caches_prefixes:
            return
        full_count = min(sequence.computed_count, len(sequence.token_ids)) // self._block_size
        if full_count > sequence.published_count:
            self._index.publish(sequence, range(sequence.published_count, full_count), self._token_columns)
            sequence.published_count = full_count
