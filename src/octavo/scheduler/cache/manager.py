"""The cache manager. It gives sequences their blocks in every cache group and their states, and takes them back.

A sequence has one block table for all groups. It has a row for each `block_size` tokens and a column for each group,
and is stored row by row. An entry is `NO_BLOCK` where the group keeps nothing.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

from octavo.config.cache_layout import CacheLayout, FullAttention
from octavo.errors import InvalidRequestError
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.cache.branch_points import Arrivals, add_branch_point, find_branch_token, list_branch_points
from octavo.scheduler.cache.entries import CacheEntries
from octavo.scheduler.cache.invalid_blocks import PoolBlock, trace_invalid_blocks
from octavo.scheduler.cache.prefix_index import NO_HIT, HashOf, PrefixHit, PrefixIndex
from octavo.scheduler.cache.states import SPACING, StateCache
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK, StateSlots

# A sequence, columns and rows of its entries, and whether it computes them or has found them in the prefix cache.
Listener: TypeAlias = Callable[[Sequence, range, range, bool], None]


class CacheManager:
    def __init__(self, layout: CacheLayout, block_count: int, caches_prefixes: bool) -> None:
        self.layout = layout
        self.caches_prefixes = caches_prefixes
        # Prompt tokens since the start: those found in the prefix cache, and those that lacked a snapshot or a window.
        self.hit_count = self.recomputed_count = 0
        self._block_count = block_count
        self._block_size = layout.block_size
        self._width = len(layout.groups)
        self.pools = [BlockPool(count) for count in layout.size_pools(block_count)]
        self._columns = dict(zip(self.pools, layout.pool_groups, strict=True))
        self._pool_of_column = [pool for pool, columns in self._columns.items() for _ in columns]
        self._index = PrefixIndex(self._pool_of_column, layout)
        # The columns of the groups that leave blocks behind as a sequence goes on.
        self._sliding = {
            group: [column for column, own in enumerate(layout.groups) if own == group]
            for group in layout.groups
            if group != FullAttention()
        }
        self._states = layout.states and StateCache(layout, block_count, caches_prefixes)
        if self._states:
            self.pools.append(self._states.pool)
        self.frees_early = bool(self._sliding or self._states)
        self._arrivals = Arrivals(layout.block_size) if caches_prefixes and layout.needs_branch_points else None
        self.entries = CacheEntries(layout, self._index, self._states)
        self._listener: Listener = lambda sequence, columns, rows, is_computed: None
        self._nothing_expected: list[Container[bytes]] = [()] * (self._width + 1)

    @property
    def usage(self) -> float:
        """The share that sequences hold of the fullest pool, which is the one that makes others wait."""
        return max(pool.used_count / pool.block_count for pool in self.pools)

    def listen(self, listener: Listener) -> None:
        """Have it told of the blocks and the lasting snapshots that enter the prefix cache, or are used from there."""
        self._listener = listener
        if self._states is not None:
            column, size = range(self._width, self._width + 1), self._block_size
            self._states.listener = lambda sequence, border, is_computed: listener(
                sequence, column, range(border // size - 1, border // size), is_computed
            )

    def expect(self, sequence: Sequence) -> None:
        """Take note of a new sequence, or refuse one that could never finish."""
        layout = self.layout
        # The last token is never computed. Whatever fits alone will finish, since the first in rank always wins.
        if layout.count_blocks(sequence.max_length - 1) > self._block_count:
            raise InvalidRequestError(
                f"The request may reach {sequence.max_length} tokens, but the KV cache holds "
                f"{layout.longest_sequence(self._block_count, sequence.max_length)}. Lower max_tokens, or enlarge the "
                "cache.",
                "max_tokens",
            )
        for image in sequence.inputs.images if layout.keeps_images_whole else ():
            if image.length > layout.chunk_size:
                raise InvalidRequestError(
                    f"An image has {image.length} tokens, which this model must read in one step of at most "
                    f"{layout.chunk_size}. Ask for fewer image tokens, or raise max_num_batched_tokens.",
                    "mm_processor_kwargs",
                )
        if self._arrivals is not None:
            self._arrivals.add(sequence)

    def find_cached(self, sequence: Sequence, expected: list[Container[bytes]] | None = None) -> PrefixHit:
        """The cached tokens that would follow the sequence's own blocks.

        `expected` has, for each column of `entries`, further hashes that count as cached.
        """
        if not self.caches_prefixes or sequence.is_scoring_prompt:
            return NO_HIT
        size, columns = self._block_size, expected or self._nothing_expected
        # The last token is always computed, for its logits.
        start, end = sequence.slot_count // size, (len(sequence.token_ids) - 1) // size

        def restrict(row: int) -> int:
            if self.layout.keeps_images_whole and (image := sequence.image_around(row * size)):
                return image.start // size
            return self._find_state(sequence.block_hash, start, row, columns[-1])

        return self._index.find(sequence.block_hash, start, end, restrict, columns)

    def count_cached(self, hashes: list[bytes], expected: Container[bytes]) -> int:
        """The cached tokens of a prompt with these block hashes, once the `expected` blocks have been computed."""

        def hash_of(row: int, block_size: int) -> bytes:
            return hashes[row]

        hit = self._index.find(
            hash_of, 0, len(hashes), lambda row: self._find_state(hash_of, 0, row, expected), [expected] * self._width
        )
        return hit.token_count

    def is_better_hit_coming(self, sequence: Sequence) -> bool:
        """Whether the sequence should wait for what a running one is about to compute."""
        if self._states is None or sequence.is_scoring_prompt:
            return False
        return self._states.is_snapshot_coming(sequence, lambda: self.find_cached(sequence).token_count)

    def can_start(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether its whole prompt fits. Starting one that does not would only lead to its preemption."""
        for pool, needed in zip(self._columns, self.layout.count_pool_blocks(len(sequence.token_ids)), strict=True):
            if needed - sum(map(pool.is_held, self._select(hit.block_ids, pool))) > pool.free_count:
                return False
        return self._states is None or self._states.can_start(sequence, hit.token_count)

    def adopt(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Start a sequence, or let it skip the tokens that `find_cached` found. Its own blocks must be full."""
        is_first_reading = not sequence.preemption_count and len(sequence.token_ids) == len(
            sequence.inputs.prompt_token_ids
        )
        if is_first_reading and not sequence.slot_count:
            self.recomputed_count += hit.matched_count - hit.token_count
            has_snapshot = self._states is not None and hit.matched_count < hit.token_count + SPACING
            if self._arrivals is not None and not has_snapshot:
                add_branch_point(sequence, hit.matched_count)
        if hit.token_count:
            self._publish(sequence)
            for pool in self._columns:
                pool.share(self._select(hit.block_ids, pool))
            sequence.block_ids = sequence.block_ids + hit.block_ids
            sequence.computed_count = sequence.slot_count = sequence.slot_count + hit.token_count
            rows = range(sequence.published_count, sequence.slot_count // self._block_size)
            self._listener(sequence, range(self._width), rows, False)
            sequence.published_count = rows.stop
            if is_first_reading:
                sequence.cached_token_count += hit.token_count
                self.hit_count += hit.token_count
        if self._states is not None:
            self._states.adopt(sequence)
        if self.frees_early and not sequence.steps_in_flight:
            self.free_before(sequence, sequence.computed_count)

    def limit_chunk(self, sequence: Sequence, count: int) -> int:
        """How many tokens a chunk should take if `count` fit. For an image that must stay whole, that may be more."""
        if count > self.layout.chunk_size:
            free_rows = min(pool.free_count // len(columns) for pool, columns in self._columns.items())
            count = min(count, max(self.layout.chunk_size, free_rows // 2 * self._block_size))
        start = sequence.computed_count
        end = start + count if self._states is None else self._states.limit_chunk(sequence, start + count)
        if self.layout.keeps_images_whole and (image := sequence.image_around(end)):
            end = image.start if image.start > start else image.end
        return end - start

    def has_room(self, sequence: Sequence, end: int) -> bool:
        """Whether `allocate` can be called. A sequence whose state is lost has none until it is preempted."""
        if self._states is not None and self._states.is_lost(sequence):
            return False
        return end <= sequence.slot_count or self._has_rows(self._count_new_rows(sequence, end))

    def allocate(self, sequence: Sequence, end: int) -> StateSlots | None:
        """Get the blocks for a chunk that ends at `end`, and enter the full ones in the prefix cache."""
        if end > sequence.slot_count:
            self._grow(sequence, end)
        slots = None if self._states is None else self._states.advance(sequence, end)
        sequence.computed_count = end
        self._publish(sequence)
        if slots is None:
            next_full = (
                (sequence.published_count + 1) * self._block_size if self.caches_prefixes else sequence.max_length
            )
            sequence.allocated_end = min(sequence.slot_count, next_full - 1)
        return slots

    def allocate_lookahead(self, sequence: Sequence, end: int, running_count: int) -> None:
        """Get slots for draft tokens up to `end`, if that leaves each running sequence blocks for its next token."""
        if end > sequence.slot_count and self._has_rows(self._count_new_rows(sequence, end) + running_count):
            self._grow(sequence, end)

    def free_before(self, sequence: Sequence, position: int) -> None:
        """Free what no token from `position` on reads. Whatever is in the prefix cache stays until it is evicted.

        No step in flight, and no later one, may compute an earlier token of this sequence.
        """
        size, width = self._block_size, self._width
        if self.layout.windows is not None:
            find_branch_token(sequence, sequence.freed_before, min(position, len(sequence.token_ids)))
        for group, columns in self._sliding.items():
            rows = range(group.first_block(sequence.freed_before, size), group.first_block(position, size))
            if not rows:
                continue
            self._publish(sequence)
            table = sequence.block_ids = sequence.block_ids[:]
            pool, kept = self._pool_of_column[columns[0]], self._select_kept(sequence, rows, columns[0])
            for row in reversed(rows):
                entries = [entry for column in columns if table[entry := row * width + column] != NO_BLOCK]
                pool.free([table[entry] for entry in entries], is_minor=row not in kept)
                for entry in entries:
                    table[entry] = NO_BLOCK
        if self._states is not None:
            self._states.free_before(sequence, position)
        sequence.freed_before = position

    def free(self, sequence: Sequence) -> None:
        # A block whose last token was a placeholder could not be published when it was scheduled.
        self._publish(sequence)
        table = sequence.block_ids
        if self.frees_early and sequence.computed_count and sequence.published_count:
            # Blocks that were freed on the way would be evicted first, though a prefix is likelier to be shared than
            # what follows it. Freeing them again with the rest puts the sequence's tail first.
            table, hashes = table[:], sequence.block_hashes(0, sequence.published_count, self._block_size)
            for column in range(self._width):
                rows = self._select_kept(sequence, range(len(hashes)), column, sequence.computed_count)
                self._index.take_cached(table, hashes, column, rows)
        for pool in self._columns:
            pool.free(self._select(table, pool))
        if self._states is not None:
            self._states.free(sequence)
        if self._arrivals is not None:
            self._arrivals.discard(sequence)
        sequence.forget_blocks()

    def invalidate(self, holders: Mapping[int, Sequence], invalid_from: Mapping[int, int]) -> list[Sequence]:
        """Withdraw each named sequence's blocks from that position on. Returns the sequences that rely on them."""
        holdings = {key: self._list_held(sequence) for key, sequence in holders.items()}
        first_rows = {key: position // self._block_size for key, position in invalid_from.items()}
        invalid, dependents = trace_invalid_blocks(holdings, first_rows)
        for pool, block_id in invalid:
            pool.withdraw([block_id])
        for key in dependents:
            # This leaves it nothing to publish when its blocks are freed.
            holders[key].computed_count = 0
        return [holders[key] for key in dependents]

    def reset(self) -> None:
        """Empty the prefix cache."""
        for pool in self.pools:
            pool.withdraw_all()

    def _find_state(self, hash_of: HashOf, start: int, end: int, expected: Container[bytes]) -> int:
        return end if self._states is None else self._states.find_last(hash_of, start, end, expected)

    def _select(self, table: array[int], pool: BlockPool) -> array[int]:
        """The table's blocks in one pool."""
        if not self._sliding:
            return table
        if len(self._columns) == 1:
            return array("i", [block_id for block_id in table if block_id != NO_BLOCK])
        columns, width = self._columns[pool], self._width
        return array("i", [own for entry, own in enumerate(table) if own != NO_BLOCK and entry % width in columns])

    def _select_kept(self, sequence: Sequence, rows: range, column: int, end: int = 0) -> range | set[int]:
        """The rows worth keeping. In the windows' own pool, those that a hit near a branch point or `end` needs."""
        if self._pool_of_column[column] is self.pools[0]:
            return rows
        group, size = self.layout.groups[column], self._block_size
        points = [*list_branch_points(sequence), end]
        spans = [(group.first_block(point - SPACING, size), point // size + 1) for point in points]
        return {row for first, stop in spans for row in range(max(first, rows.start), min(stop, rows.stop))}

    def _list_held(self, sequence: Sequence) -> list[tuple[int, PoolBlock]]:
        held = [
            (entry // self._width, (self._pool_of_column[entry % self._width], block_id))
            for entry, block_id in enumerate(sequence.block_ids)
            if block_id != NO_BLOCK
        ]
        if self._states is not None:
            held += [(row, (self._states.pool, slot)) for row, slot in self._states.list_held(sequence)]
        return held

    def _count_new_rows(self, sequence: Sequence, end: int) -> int:
        return -(-(end - sequence.slot_count) // self._block_size)

    def _has_rows(self, row_count: int) -> bool:
        if len(self._columns) == 1:
            return row_count * self._width <= self.pools[0].free_count
        return all(row_count * len(columns) <= pool.free_count for pool, columns in self._columns.items())

    def _grow(self, sequence: Sequence, end: int) -> None:
        row_count = self._count_new_rows(sequence, end)
        if len(self._columns) == 1:
            block_ids = self.pools[0].allocate(row_count * self._width)
        else:
            block_ids = [pool.allocate(1)[0] for pool in self._pool_of_column * row_count]
        sequence.block_ids = sequence.block_ids + array("i", block_ids)
        sequence.slot_count += row_count * self._block_size

    def _publish(self, sequence: Sequence) -> None:
        """Enter full blocks in the prefix cache. Steps run in order, so they are written before any is read."""
        if not self.caches_prefixes:
            return
        full_count = min(sequence.computed_count, len(sequence.token_ids)) // self._block_size
        if full_count > sequence.published_count:
            rows = range(sequence.published_count, full_count)
            self._index.publish(sequence, rows)
            self._listener(sequence, range(self._width), rows, True)
            sequence.published_count = full_count
