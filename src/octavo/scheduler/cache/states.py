"""The blocks of the cache groups that keep a state of a fixed size."""

from __future__ import annotations

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.cache.prefix_index import PrefixIndex
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK, BlockCopy


class StateBlocks:
    """A chunk updates, in place, the block in the row of its last token. From position 0 it starts with an empty state.

    A state cannot be taken back to an earlier token, so a prefix can be reused only where a snapshot was kept. Where a
    chunk ends at a block's border within the prompt, its block stays behind as a snapshot, and the sequence goes on in
    a copy. A prefix hit starts from such a copy too. The executor must never ask for a position to be computed again.
    """

    def __init__(
        self, pool: BlockPool, index: PrefixIndex, layout: CacheLayout, columns: list[int], keeps_snapshots: bool
    ) -> None:
        self._pool = pool
        self._index = index
        self._block_size = layout.block_size
        self._width = len(layout.groups)
        self._columns = columns
        self._keeps_snapshots = keeps_snapshots

    def adopt(self, sequence: Sequence) -> None:
        """The sequence's table now ends in a snapshot."""
        sequence.state_row = sequence.computed_count // self._block_size - 1
        sequence.is_state_shared = True

    def limit_chunk(self, sequence: Sequence, count: int) -> int:
        """A chunk stops at the last border that it reaches before the prompt's end, so that a snapshot is kept."""
        start = sequence.computed_count
        end = min(start + count, len(sequence.inputs.prompt_token_ids) - 1)
        border = end - end % self._block_size
        return border - start if self._keeps_snapshots and border > start else count

    def count_missing(self, sequence: Sequence) -> int:
        return len(self._columns) if sequence.state_row is None or self._is_at_snapshot(sequence) else 0

    def advance(self, sequence: Sequence, end: int) -> list[BlockCopy]:
        """Bring the state to the row of a chunk that ends at `end`. Returns the copies that must come first."""
        old_row, row = sequence.state_row, (end - 1) // self._block_size
        if row == old_row:
            return []
        table = sequence.block_ids = sequence.block_ids[:]
        is_at_snapshot, copies = self._is_at_snapshot(sequence), []
        if old_row is not None and is_at_snapshot:
            self._index.publish(sequence, range(old_row, old_row + 1), self._columns)
        for column in self._columns:
            entry = row * self._width + column
            if old_row is None:
                [table[entry]] = self._pool.allocate(1)
                continue
            old_entry = old_row * self._width + column
            if is_at_snapshot:
                [table[entry]] = self._pool.allocate(1)
                copies.append(BlockCopy(column, table[old_entry], table[entry]))
            else:
                table[entry], table[old_entry] = table[old_entry], NO_BLOCK
        sequence.state_row, sequence.is_state_shared = row, False
        return copies

    def _is_at_snapshot(self, sequence: Sequence) -> bool:
        position = sequence.computed_count
        is_in_prompt = position < len(sequence.inputs.prompt_token_ids)
        return sequence.is_state_shared or (self._keeps_snapshots and is_in_prompt and not position % self._block_size)
