"""Chooses a replica for each request."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence import Sequence

# What an unfinished sequence weighs, in prompt tokens: it adds a row to each step of a typical answer.
# Its own `max_tokens` is no guide, since that is often the whole context.
_SEQUENCE_TOKENS = 128


@dataclass(eq=False)
class _Destination:
    scheduler: Scheduler
    # Of the prompts that have been sent here and are not yet computed: their blocks, and the tokens that they lack.
    pending_blocks: Counter[bytes] = field(default_factory=Counter)
    pending_tokens: int = 0
    request_count: int = 0

    @property
    def load(self) -> int:
        return self.pending_tokens + self.scheduler.sequence_count * _SEQUENCE_TOKENS


class Router:
    """Sends a request where the least work stands before its answer: the replica's load, and the uncached prompt.

    So a popular prefix stays on one replica until the queue there costs more than computing it again on another.
    """

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self._destinations = [_Destination(scheduler) for scheduler in schedulers]
        # By the id of a request's first sequence.
        self._pending: dict[int, tuple[_Destination, list[bytes], int]] = {}

    def add(self, sequences: list[Sequence]) -> None:
        """One request's sequences stay together, because they share their prompt."""
        first, cache = sequences[0], self._destinations[0].scheduler.cache
        length, block_size = len(first.token_ids), cache.layout.block_size
        block_count = (length - 1) // block_size if cache.caches_prefixes else 0
        hashes = first.block_hashes(0, block_count, block_size)
        usable = [] if first.is_scoring_prompt else hashes
        missing = {
            each: length - each.scheduler.cache.count_cached(usable, each.pending_blocks) for each in self._destinations
        }
        # Equals take turns, so that every replica's cache is used.
        best = min(missing, key=lambda each: (each.load + missing[each], each.request_count))
        for sequence in sequences:
            best.scheduler.add(sequence)
        best.request_count += 1
        best.pending_blocks.update(hashes)
        best.pending_tokens += missing[best]
        self._pending[first.sequence_id] = (best, hashes, missing[best])

    def finish_prompt(self, sequence_id: int) -> None:
        """The sequence's prompt has been computed, or never will be. Only the replica's prefix cache counts now."""
        if sequence_id not in self._pending:
            return
        destination, hashes, token_count = self._pending.pop(sequence_id)
        destination.pending_tokens -= token_count
        for block_hash in hashes:
            destination.pending_blocks[block_hash] -= 1
            if not destination.pending_blocks[block_hash]:
                del destination.pending_blocks[block_hash]
