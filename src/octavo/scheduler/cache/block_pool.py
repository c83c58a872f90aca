"""Who holds each block of the KV cache, and which full blocks can be found again by their content."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence

# Minor blocks are those that no prompt is expected to need. They keep one place for every so many of the others, or a
# full pool would never hold any.
MINOR_SHARE = 8


class BlockPool:
    """Counts references to blocks. It keeps no record of a block before that block's first use.

    A block's memory is committed when it is first written. So blocks are handed out in this order:
    freed ones with nothing worth keeping, never-used ones from the lowest up, and last the cached
    ones that have been idle for longest. Of those, the minor ones go first.
    """

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._reference_counts: dict[int, int] = {}
        self._blank: list[int] = []
        self._first_unused = 0
        # Cached blocks that nobody holds, the next to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._minor: OrderedDict[int, None] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}
        # How often each block has been handed out. A full one keeps its content for as long as that stays the same.
        self.generations: dict[int, int] = {}

    @property
    def used_count(self) -> int:
        return len(self._reference_counts)

    @property
    def free_count(self) -> int:
        return self.block_count - len(self._reference_counts)

    def is_held(self, block_id: int) -> bool:
        return block_id in self._reference_counts

    def allocate(self, count: int) -> list[int]:
        """Take `count` blocks to write to. The caller has checked `free_count`."""
        block_ids = []
        for _ in range(count):
            if self._blank:
                block_id = self._blank.pop()
            elif self._first_unused < self.block_count:
                block_id = self._first_unused
                self._first_unused += 1
            else:
                has_many_minor = len(self._minor) > len(self._idle) // MINOR_SHARE
                block_id, _ = (self._minor if has_many_minor else self._idle).popitem(last=False)
                del self._block_of_hash[self._hash_of_block.pop(block_id)]
            self._reference_counts[block_id] = 1
            self.generations[block_id] = self.generations.get(block_id, 0) + 1
            block_ids.append(block_id)
        return block_ids

    def share(self, block_ids: Iterable[int]) -> None:
        """Take a reference to blocks that `find` returned."""
        for block_id in block_ids:
            (self._minor if block_id in self._minor else self._idle).pop(block_id, None)
            self._reference_counts[block_id] = self._reference_counts.get(block_id, 0) + 1

    def free(self, block_ids: Sequence[int], *, is_minor: bool = False) -> None:
        """Give back one sequence's blocks. Its tail will be evicted first, being useless without its head."""
        idle = self._minor if is_minor else self._idle
        for block_id in reversed(block_ids):
            self._reference_counts[block_id] -= 1
            if self._reference_counts[block_id]:
                continue
            del self._reference_counts[block_id]
            if block_id in self._hash_of_block:
                idle[block_id] = None
            else:
                self._blank.append(block_id)

    def touch(self, block_id: int, *, is_minor: bool = False) -> None:
        """Count a cached block as just used."""
        self.share([block_id])
        self.free([block_id], is_minor=is_minor)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def publish(self, block_id: int, block_hash: bytes) -> None:
        """Let a held block be found, unless another with the same content already can be."""
        if block_hash not in self._block_of_hash:
            self._block_of_hash[block_hash] = block_id
            self._hash_of_block[block_id] = block_hash

    def withdraw(self, block_ids: Iterable[int]) -> None:
        """Take blocks out of the prefix cache. Whoever holds them keeps them."""
        for block_id in block_ids:
            if block_id in self._hash_of_block:
                del self._block_of_hash[self._hash_of_block.pop(block_id)]
            for idle in (self._idle, self._minor):
                if block_id in idle:
                    del idle[block_id]
                    self._blank.append(block_id)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._hash_of_block))
