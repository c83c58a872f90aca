"""Who holds each block of the KV cache, and which full blocks can be found again by their content."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_hash(salt: bytes = b"", adapter_digest: bytes = b"") -> bytes:
    """The parent of a sequence's first block. Sequences with different salts or adapters share no block."""
    # The salt is the client's, so it must not be able to pass for a digest.
    return hashlib.sha256(hashlib.sha256(salt).digest() + adapter_digest).digest()


def hash_block(parent: bytes, token_ids: Sequence[int], extra_key: bytes = b"") -> bytes:
    """Name a full block by its tokens, all before them, and whatever else its keys and values depend on."""
    # The first two parts have fixed lengths, so no two inputs run together into the same bytes.
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + extra_key).digest()


class BlockPool:
    """Counts references to blocks. It keeps no record of a block before that block's first use.

    A block's memory is committed when it is first written. So blocks are handed out in this order:
    freed ones with nothing worth keeping, never-used ones from the lowest up, and last the cached
    ones that have been idle for longest.
    """

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._reference_counts: dict[int, int] = {}
        self._blank: list[int] = []
        self._first_unused = 0
        # Cached blocks that nobody holds, the next to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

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
                block_id, _ = self._idle.popitem(last=False)
                del self._block_of_hash[self._hash_of_block.pop(block_id)]
            self._reference_counts[block_id] = 1
            block_ids.append(block_id)
        return block_ids

    def share(self, block_ids: Iterable[int]) -> None:
        """Take a reference to blocks that `find` returned."""
        for block_id in block_ids:
            self._idle.pop(block_id, None)
            self._reference_counts[block_id] = self._reference_counts.get(block_id, 0) + 1

    def free(self, block_ids: Sequence[int]) -> None:
        """Give back one sequence's blocks. Its tail will be evicted first, being useless without its head."""
        for block_id in reversed(block_ids):
            self._reference_counts[block_id] -= 1
            if self._reference_counts[block_id]:
                continue
            del self._reference_counts[block_id]
            if block_id in self._hash_of_block:
                self._idle[block_id] = None
            else:
                self._blank.append(block_id)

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
            if block_id in self._idle:
                del self._idle[block_id]
                self._blank.append(block_id)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._hash_of_block))
