"""The executor for one device: the runner, on the caller's thread."""

from __future__ import annotations

from concurrent.futures import Future

from octavo.engine.step import ChunkResult, Step
from octavo.errors import EngineDeadError
from octavo.executor.runner import Runner


class InProcessExecutor:
    # A step has ended when `submit` returns, so there is nothing to overlap.
    max_steps_in_flight = 1

    def __init__(self, runner: Runner, block_count: int) -> None:
        self._runner: Runner | None = runner
        self.block_count = block_count

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        future: Future[list[ChunkResult]] = Future()
        try:
            if self._runner is None:
                raise EngineDeadError("The engine is closed.")
            future.set_result(self._runner.run(step))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._runner = None
