"""Detects an engine that hangs, as opposed to one that is slow."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from octavo.common.logs import logger
from octavo.errors import EngineDeadError

# A stall is counted in polls and not by the clock, so that a pause of the whole process counts only once.
_POLLS = 20


class Watchdog:
    """Watches the engine's thread and each replica separately, since one replica can hang while the others work."""

    def __init__(self, read_replicas: Callable[[], list[tuple[int, bool]]], seconds: float) -> None:
        """`read_replicas` is `SyncEngine.progress`."""
        self._read_replicas = read_replicas
        self._seconds = seconds
        self._iteration_count = 0
        self._is_idle = False
        # What has stalled, and at which count.
        self._stalled: dict[str, int] = {}
        self._is_watching, self._is_closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="octavo-watchdog", daemon=True)
        self._thread.start()

    def count_iteration(self) -> None:
        self._iteration_count += 1

    @contextmanager
    def idle(self) -> Iterator[None]:
        """While the engine's thread has nothing to do."""
        self._is_idle = True
        yield
        self._is_idle = False
        self._is_watching.set()

    def check(self) -> None:
        # The counts are read again, so that a stall ends with the first progress and not with the next poll.
        if counts := self._read_counts():
            self._is_watching.set()
        if self._stalled.items() & counts.items():
            raise EngineDeadError(
                f"The engine has made no progress for {self._seconds:g} s: a step, a rank or a logits processor hangs. "
                "Start it again, or raise max_stall_seconds if that is only slow."
            )

    def close(self) -> None:
        self._is_closed.set()
        self._is_watching.set()
        self._thread.join()

    def _read_counts(self) -> dict[str, int]:
        """The progress count of each replica or thread that has work."""
        replicas = self._read_replicas()
        counts = {f"replica {number}": count for number, (count, is_busy) in enumerate(replicas) if is_busy}
        if not self._is_idle:
            counts["the engine's thread"] = self._iteration_count + sum(count for count, _ in replicas)
        return counts

    def _run(self) -> None:
        polls: Counter[tuple[str, int]] = Counter()
        while self._is_watching.wait() and not self._is_closed.wait(self._seconds / _POLLS):
            # With nothing to watch, it sleeps, so that an idle server never wakes.
            self._is_watching.clear()
            polls = Counter({seen: polls[seen] + 1 for seen in self._read_counts().items()})
            if polls or self._is_closed.is_set():
                self._is_watching.set()
            stalled = dict(seen for seen, times in polls.items() if times > _POLLS)
            if stalled and not self._stalled:
                logger.error("No progress for %g s in %s. Health checks fail.", self._seconds, " and ".join(stalled))
            elif self._stalled and not stalled:
                logger.warning("The engine makes progress again.")
            self._stalled = stalled
