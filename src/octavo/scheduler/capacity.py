"""Whether a waiting sequence can start beside those that run."""

from __future__ import annotations

from collections.abc import Iterable

from octavo.scheduler.cache.manager import CacheManager
from octavo.scheduler.running_set import RunningSet
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.start_conditions import StartCondition


class Capacity:
    def __init__(
        self, running: RunningSet, max_running: int, cache: CacheManager, start_conditions: Iterable[StartCondition]
    ) -> None:
        self._running = running
        self._max_running = max_running
        self._cache = cache
        self.conditions = list(start_conditions)

    @property
    def free_places(self) -> int:
        return self._max_running - len(self._running)

    @property
    def is_below_limit(self) -> bool:
        return len(self._running) < self._max_running

    def fits(self, sequence: Sequence) -> bool:
        return self.is_below_limit and self._cache.can_start(sequence, self._cache.find_cached(sequence))

    def meets_conditions(self, sequence: Sequence, spare_tokens: int) -> bool:
        return all(condition(sequence, self._running, spare_tokens) for condition in self.conditions)

    def admits(self, sequence: Sequence, spare_tokens: int) -> bool:
        return self.fits(sequence) and self.meets_conditions(sequence, spare_tokens)
