"""The loop: schedule, execute, update."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future

from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import SequenceUpdate
from octavo.engine.step import ChunkResult, Executor, Step
from octavo.errors import EngineDeadError
from octavo.logs import logger


class EngineCore:
    """Keeps as many steps in flight as the executor takes."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._in_flight: deque[tuple[Step, Future[list[ChunkResult]]]] = deque()

    @property
    def has_work(self) -> bool:
        """True also after the last sequence has ended, until the executor has heard of it."""
        return bool(self._in_flight) or self._scheduler.has_work

    def step(self) -> list[SequenceUpdate]:
        """Start what can be started, and wait for the oldest step. Raises only if the engine is dead."""
        while len(self._in_flight) < self._executor.max_steps_in_flight:
            step = self._scheduler.schedule()
            if step is None:
                break
            self._in_flight.append((step, self._submit(step)))
        if not self._in_flight:
            return []

        step, future = self._in_flight[0]
        # Waits while the step is still queued, so that an interrupt here does not lose it.
        error = future.exception()
        self._in_flight.popleft()
        if error is None:
            return self._scheduler.land(step, future.result())
        if isinstance(error, EngineDeadError):
            raise error
        logger.error("A step failed, and its requests with it.", exc_info=error)
        return self._scheduler.fail(step, f"The model's step failed: {type(error).__name__}: {error}")

    def _submit(self, step: Step) -> Future[list[ChunkResult]]:
        try:
            return self._executor.submit(step)
        except Exception as error:
            # Failures are dealt with in the steps' order, like results.
            future: Future[list[ChunkResult]] = Future()
            future.set_exception(error)
            return future
