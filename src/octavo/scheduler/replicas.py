"""Drives every replica's loop from one thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from octavo.errors import EngineDeadError
from octavo.scheduler.core import EngineCore
from octavo.scheduler.router import Router
from octavo.scheduler.scheduler import SchedulerStats
from octavo.scheduler.sequence import Sequence, SequenceUpdate

# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_WAIT_SECONDS = 0.2
_INTERRUPT = object()


class Replicas:
    """It waits for whichever replica is done first, so a slow one holds up no other. If one dies, all do."""

    def __init__(self, cores: list[EngineCore]) -> None:
        self._cores = cores
        self._router = Router([core.scheduler for core in cores]) if len(cores) > 1 else None
        # Whatever is put here ends a wait. Unlike an event, this queue may be used in a finaliser.
        self._signals: SimpleQueue[object] = SimpleQueue()
        self._failure: str | None = None
        self.watch(self._fail)

    @property
    def has_work(self) -> bool:
        return any(core.has_work for core in self._cores)

    def add(self, sequences: list[Sequence]) -> None:
        """Queue one request's sequences."""
        if self._router is not None:
            self._router.add(sequences)
            return
        for sequence in sequences:
            self._cores[0].scheduler.add(sequence)

    def abort(self, sequence_id: int) -> None:
        for core in self._cores:
            core.scheduler.abort(sequence_id)
        if self._router is not None:
            self._router.finish_prompt(sequence_id)

    def step(self) -> list[SequenceUpdate]:
        """Start what can be started, and wait until a step ends somewhere. Raises only if the engine is dead."""
        self.launch()
        return self.collect()

    def launch(self) -> None:
        self.check_health()
        for core in self._cores:
            core.launch(self._signals.put)

    def collect(self) -> list[SequenceUpdate]:
        try:
            updates = [update for core in self._wait() for update in core.complete()]
        except EngineDeadError as error:
            self._fail(str(error))
            raise
        if self._router is not None:
            for update in updates:
                if update.token_ids or update.finish_reason:
                    self._router.finish_prompt(update.sequence_id)
        return updates

    def reset_prefix_cache(self) -> None:
        for core in self._cores:
            core.reset_prefix_cache()

    def close(self) -> None:
        with ExitStack() as closers:
            for core in self._cores:
                closers.callback(core.close)

    # The next four may be called from any thread.

    def interrupt(self) -> None:
        """Make the present or the next `step` return without waiting."""
        self._signals.put(_INTERRUPT)

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` may be called once for each replica."""
        for core in self._cores:
            core.executor.watch(on_failure)

    def check_health(self) -> None:
        if self._failure is not None:
            raise EngineDeadError(self._failure)

    def stats(self) -> SchedulerStats:
        parts = [core.scheduler.stats() for core in self._cores]
        return SchedulerStats(
            running_count=sum(part.running_count for part in parts),
            waiting_count=sum(part.waiting_count for part in parts),
            # The caches are all of one size.
            cache_usage=sum(part.cache_usage for part in parts) / len(parts),
            preemption_count=sum(part.preemption_count for part in parts),
            prefix_query_count=sum(part.prefix_query_count for part in parts),
            prefix_hit_count=sum(part.prefix_hit_count for part in parts),
            prefix_recomputed_count=sum(part.prefix_recomputed_count for part in parts),
        )

    def _wait(self) -> list[EngineCore]:
        while True:
            # The signals are taken first, so whatever happens after this look leaves one behind.
            signals = [self._signals.get() for _ in range(self._signals.qsize())]
            self.check_health()
            done = [core for core in self._cores if core.can_complete()]
            if done or _INTERRUPT in signals or not any(core.is_busy for core in self._cores):
                return done
            with suppress(Empty):
                if self._signals.get(timeout=_WAIT_SECONDS) is _INTERRUPT:
                    return []

    def _fail(self, message: str) -> None:
        # The first is the cause, and any others follow from it.
        if self._failure is None:
            self._failure = message
        self._signals.put(message)
