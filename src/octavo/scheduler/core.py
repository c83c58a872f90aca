"""One replica's loop: schedule, execute, update."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Container
from concurrent.futures import Future

from octavo.common.logs import logger
from octavo.errors import EngineDeadError
from octavo.scheduler.encoding import EncodingPacer
from octavo.scheduler.pacing import choose_paused
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence import SequenceUpdate
from octavo.scheduler.step import ChunkResult, Executor, Step


class EngineCore:
    """Keeps as many steps in flight as the executor takes. It never waits for one."""

    def __init__(
        self, scheduler: Scheduler, executor: Executor, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self._pacer = EncodingPacer(scheduler)
        self._clock = clock
        # Each with the time of its submission.
        self._in_flight: deque[tuple[Step, Future[list[ChunkResult]], float]] = deque()
        self._completion_time = clock()

    @property
    def has_work(self) -> bool:
        """True also after the last sequence has ended, until the executor has heard of it."""
        return bool(self._in_flight) or self.scheduler.has_work

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def launch(self, on_done: Callable[[object], None]) -> None:
        """Start what can be started. `on_done` is called, on any thread, as each step ends."""
        while len(self._in_flight) < self.executor.max_steps_in_flight:
            step = self._pacer.schedule(self._paused())
            if step is None:
                break
            submission_time = self._clock()
            future = self._submit(step)
            self._in_flight.append((step, future, submission_time))
            future.add_done_callback(on_done)

    def can_complete(self) -> bool:
        return bool(self._in_flight) and self._in_flight[0][1].done()

    def complete(self) -> list[SequenceUpdate]:
        """Take in the oldest step, which has ended. Raises only if the engine is dead."""
        step, future, submission_time = self._in_flight.popleft()
        # The gap that a stream sees: from step to step, or in a pipeline, the way through all the stages.
        start = max(submission_time, self._completion_time) if self.executor.runs_ahead else submission_time
        self._completion_time = self._clock()
        error = future.exception()
        if error is None:
            if step.encoding is not None:
                [result] = future.result()
                assert result.encoded is not None
                return self._pacer.complete(result.encoded, self._completion_time - start)
            self._pacer.token_step_seconds = self._completion_time - start
            if step.prompt_load is not None:
                self.scheduler.prompt_costs.record(step.prompt_load, self._completion_time - start)
            return self.scheduler.complete(step, future.result())
        if isinstance(error, EngineDeadError):
            raise error
        logger.error("A step failed, and its requests with it.", exc_info=error)
        reason = f"The model's step failed: {type(error).__name__}: {error}"
        return self.scheduler.fail(step, reason) if step.encoding is None else self._pacer.fail(reason)

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.reset()

    def close(self) -> None:
        self.executor.close()

    def _paused(self) -> Container[int]:
        if self.executor.runs_ahead:
            return ()
        return choose_paused(self.scheduler.running, self.executor.max_steps_in_flight, len(self._in_flight))

    def _submit(self, step: Step) -> Future[list[ChunkResult]]:
        try:
            return self.executor.submit(step)
        except Exception as error:
            # Failures are dealt with in the steps' order, like results.
            future: Future[list[ChunkResult]] = Future()
            future.set_exception(error)
            return future
