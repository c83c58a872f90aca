"""The KV cache's groups: what each kind of layer keeps of a sequence, and how many blocks that takes.

All groups take their blocks from one pool. A pool block holds `block_size` tokens, or one state, for every layer of
one group.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import Protocol


class CacheGroup(Protocol):
    def first_block(self, position: int, block_size: int) -> int:
        """The index of the first block that the token at `position`, or any later one, reads."""

    def count_blocks(self, length: int, chunk_size: int, block_size: int) -> int:
        """The most blocks that one step needs, for a sequence of up to `length` tokens."""


@dataclass(frozen=True)
class FullAttention:
    """Keeps every token's keys and values."""

    def first_block(self, position: int, block_size: int) -> int:
        return 0

    def count_blocks(self, length: int, chunk_size: int, block_size: int) -> int:
        return -(-length // block_size)


@dataclass(frozen=True)
class SlidingWindow:
    """Keeps the keys and values that later tokens can still see."""

    # The keys that a token sees, its own included.
    window: int

    @property
    def _reach(self) -> int:
        """The earlier tokens that are kept. There is always one, so that a prefix hit ends in a block."""
        return max(1, self.window - 1)

    def first_block(self, position: int, block_size: int) -> int:
        return max(0, position - self._reach) // block_size

    def count_blocks(self, length: int, chunk_size: int, block_size: int) -> int:
        # The first key may be the last one of its block.
        spanned = 1 + -(-(self._reach + chunk_size - 1) // block_size)
        return min(spanned, -(-length // block_size))


@dataclass(frozen=True)
class RecurrentState:
    """Keeps one state of a fixed size, which stands at the index of the last token that it has taken in."""

    def first_block(self, position: int, block_size: int) -> int:
        return max(0, position - 1) // block_size

    def count_blocks(self, length: int, chunk_size: int, block_size: int) -> int:
        # The state, and the snapshot that it is copied from.
        return 2


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    # The most tokens of one sequence in a step.
    chunk_size: int
    groups: tuple[CacheGroup, ...] = (FullAttention(),)

    def count_pool_blocks(self, length: int) -> int:
        """What a sequence needs in order to reach `length` tokens."""
        return sum(group.count_blocks(length, self.chunk_size, self.block_size) for group in self.groups)

    def count_blocks(self, length: int) -> int:
        """The same in the unit of `num_gpu_blocks`, which is one pool block for each group."""
        return -(-self.count_pool_blocks(length) // len(self.groups))

    def longest_sequence(self, block_count: int, limit: int) -> int:
        """The length, up to `limit`, that one sequence can reach in a cache of `block_count` blocks."""
        return bisect_right(range(1, limit + 1), block_count, key=self.count_blocks)
