"""Lets the engines of one process use the cores in turn.

Each has a thread for every core, and those wait for each other by spinning, so two steps at once would both crawl.
"""

from __future__ import annotations

import threading
import time
from collections import deque

# An engine's threads spin for a millisecond after its last step.
_SHORTEST_SECONDS = 0.1


class TimeSlices:
    """A slice lasts as long as the step before it did, so a stream gets half of the time beside a long prompt."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # The first has the cores.
        self._queue: deque[object] = deque()
        self._step_started = self._slice_ends = self._last_step_seconds = 0.0

    def wait_for_turn(self, engine: object) -> None:
        """Before each step."""
        with self._changed:
            if len(self._queue) > 1 and time.monotonic() >= self._slice_ends:
                self.give_up(engine)
            if engine not in self._queue:
                self._queue.append(engine)
                self._changed.wait_for(lambda: self._queue[0] is engine)
                self._slice_ends = time.monotonic() + max(_SHORTEST_SECONDS, self._last_step_seconds)
            self._step_started = time.monotonic()

    def give_up(self, engine: object) -> None:
        """Once the engine has no work."""
        with self._changed:
            if self._queue and self._queue[0] is engine:
                self._queue.popleft()
                self._last_step_seconds = time.monotonic() - self._step_started if self._queue else 0.0
                self._changed.notify_all()
