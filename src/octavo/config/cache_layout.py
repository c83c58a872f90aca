"""The KV cache's groups: what each kind of layer keeps of a sequence, and how many blocks that takes.

A pool block holds `block_size` tokens for every layer of one group. The groups take their blocks from the main pool,
but for windows whose blocks have another size. Recurrent states have a pool of slots. One number, the block count,
gives the size of every pool, so that ranks agree on all of them by agreeing on it.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# One conversation's: its own, and snapshots after the system message, after the last question and the last two.
FEWEST_STATES = 5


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


class WindowPool(NamedTuple):
    """A pool for the last groups of a layout, all of which are windows."""

    group_count: int
    # The tokens that it holds for each token of the main pool, at most 1.
    share: float


class StatePool(NamedTuple):
    # It has a slot for every so many tokens of the main pool.
    tokens_per_slot: int
    # More would be of no use.
    most_slots: int | None = None


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    # The longest chunk that a sequence is sure to find blocks for. It takes a longer one only while many are free.
    chunk_size: int
    groups: tuple[CacheGroup, ...] = (FullAttention(),)
    windows: WindowPool | None = None
    states: StatePool | None = None
    # The main pool gets this many blocks before the others get more than one sequence needs.
    reserved_blocks: int = 0
    # Whether an image's tokens see each other, so that no chunk and no prefix hit may end among them.
    keeps_images_whole: bool = False

    @property
    def needs_branch_points(self) -> bool:
        """Whether there is a pool beside the main one. It is too small to serve a prefix hit at every position."""
        return self.windows is not None or self.states is not None

    @property
    def pool_groups(self) -> list[range]:
        """For each pool of blocks, the indices of its groups."""
        width = len(self.groups)
        if self.windows is None:
            return [range(width)]
        return [range(width - self.windows.group_count), range(width - self.windows.group_count, width)]

    def size_pools(self, block_count: int) -> list[int]:
        """The blocks in each pool. `block_count` is `num_gpu_blocks`, which counts those of a group in the main one."""
        counts = [block_count]
        if self.windows is not None:
            least = self._count_group_blocks(block_count * self.block_size)[1]
            counts.append(min(block_count, least + int(self.windows.share * self._count_unreserved(block_count))))
        return [count * len(own) for count, own in zip(counts, self.pool_groups, strict=True)]

    def count_slots(self, block_count: int) -> int:
        if self.states is None:
            return 0
        count = FEWEST_STATES + self._count_unreserved(block_count) * self.block_size // self.states.tokens_per_slot
        return min(count, self.states.most_slots or count)

    def count_running_states(self, block_count: int) -> int:
        """The slots that sequences may take. Snapshots keep a quarter, which they need most in a busy engine."""
        count = self.count_slots(block_count)
        return count if self.states is None or self.states.most_slots else count - count // 4

    def count_pool_blocks(self, length: int) -> list[int]:
        """What a sequence needs of each pool in order to reach `length` tokens."""
        counts = [group.count_blocks(length, self.chunk_size, self.block_size) for group in self.groups]
        return [sum(counts[own.start : own.stop]) for own in self.pool_groups]

    def count_blocks(self, length: int) -> int:
        """The smallest block count with which a sequence can reach `length` tokens."""
        return max(self._count_group_blocks(length))

    def longest_sequence(self, block_count: int, limit: int) -> int:
        """The length, up to `limit`, that one sequence can reach in a cache of `block_count` blocks."""
        return bisect_right(range(1, limit + 1), block_count, key=self.count_blocks)

    def _count_group_blocks(self, length: int) -> list[int]:
        counts = zip(self.count_pool_blocks(length), self.pool_groups, strict=True)
        return [-(-count // len(own)) for count, own in counts]

    def _count_unreserved(self, block_count: int) -> int:
        return max(0, block_count - self.reserved_blocks)


@dataclass(frozen=True)
class CacheCost:
    """The memory that a layout takes on one rank."""

    layout: CacheLayout
    # Of one block, in each pool.
    block_bytes: tuple[int, ...]
    # Of one slot.
    state_bytes: int = 0
    # Of all the states of a draft model.
    draft_state_bytes: int = 0

    def measure_pools(self, block_count: int) -> list[int]:
        """Of each pool of blocks, and then of the states."""
        sizes = zip(self.layout.size_pools(block_count), self.block_bytes, strict=True)
        return [*(count * size for count, size in sizes), self.layout.count_slots(block_count) * self.state_bytes]

    def measure(self, block_count: int) -> int:
        return sum(self.measure_pools(block_count)) + self.draft_state_bytes

    def count_fitting(self, byte_count: int, limit: int) -> int:
        """The largest block count, up to `limit`, whose pools fit."""
        return bisect_right(range(1, limit + 1), byte_count, key=self.measure)
