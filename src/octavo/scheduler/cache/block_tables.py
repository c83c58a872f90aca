"""Gives sequences their blocks, new or from the prefix cache, and takes them back."""

from __future__ import annotations

from array import array

from octavo.scheduler.cache.block_pool import BlockPool
from octavo.scheduler.sequence import Sequence


class BlockTables:
    def __init__(self, pool: BlockPool, block_size: int, caches_prefixes: bool) -> None:
        self.pool = pool
        self.block_size = block_size
        self.caches_prefixes = caches_prefixes
        # Prompt tokens that were found in the prefix cache, since the start.
        self.hit_count = 0

    def count_blocks(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def grow(self, sequence: Sequence, token_count: int) -> None:
        if token_count > len(sequence.block_ids) * self.block_size:
            new_blocks = self.pool.allocate(self.count_blocks(token_count) - len(sequence.block_ids))
            sequence.block_ids = sequence.block_ids + array("i", new_blocks)

    def find_cached(self, sequence: Sequence) -> list[int]:
        """The cached blocks that would follow the sequence's own."""
        found: list[int] = []
        if self.caches_prefixes and not sequence.is_scoring_prompt:
            # The last token is always computed, for its logits.
            for index in range(len(sequence.block_ids), (len(sequence.token_ids) - 1) // self.block_size):
                block_id = self.pool.find(sequence.block_hash(index, self.block_size))
                if block_id is None:
                    break
                found.append(block_id)
        return found

    def adopt(self, sequence: Sequence, block_ids: list[int]) -> None:
        if not block_ids:
            return
        self.pool.share(block_ids)
        sequence.block_ids = sequence.block_ids + array("i", block_ids)
        token_count = len(block_ids) * self.block_size
        sequence.computed_count += token_count
        if not sequence.preemption_count and len(sequence.token_ids) == len(sequence.inputs.prompt_token_ids):
            sequence.cached_token_count += token_count
            self.hit_count += token_count

    def publish(self, sequence: Sequence) -> None:
        """Offer full blocks to the prefix cache. Steps run in order, so they are written before any read."""
        if not self.caches_prefixes:
            return
        full_count = min(sequence.computed_count, len(sequence.token_ids)) // self.block_size
        for index in range(sequence.published_count, full_count):
            self.pool.publish(sequence.block_ids[index], sequence.block_hash(index, self.block_size))
            sequence.published_count = index + 1

    def free(self, sequence: Sequence) -> None:
        # A block whose last token was a placeholder could not be published when it was scheduled.
        self.publish(sequence)
        self.pool.free(sequence.block_ids)
        sequence.block_ids = array("i")
        sequence.computed_count = sequence.published_count = 0
