"""The executors for one device."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from octavo.engine.step import ChunkResult, Step
from octavo.errors import EngineDeadError
from octavo.executor.worker import Worker
from octavo.ops.interface import Batch


class InProcessExecutor:
    """Runs steps on the caller's thread. On a CPU, any other thread would take a core from the kernels."""

    max_steps_in_flight = 1

    def __init__(self, worker: Worker) -> None:
        self._worker: Worker | None = worker
        self.block_count = worker.block_count

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        future: Future[list[ChunkResult]] = Future()
        try:
            future.set_result(self._open_worker().run(step))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._worker = None

    def _open_worker(self) -> Worker:
        if self._worker is None:
            raise EngineDeadError("The engine is closed.")
        return self._worker


class OverlappingExecutor(InProcessExecutor):
    """Drives a card from its own thread. The caller meanwhile makes text, and schedules and packs the next step."""

    max_steps_in_flight = 2

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._thread = ThreadPoolExecutor(1, "octavo-card")

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        worker = self._open_worker()
        return self._thread.submit(_run_on_card, worker, step, worker.prepare(step))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        super().close()
        torch.cuda.empty_cache()


def _run_on_card(worker: Worker, step: Step, batch: Batch) -> list[ChunkResult]:
    try:
        return worker.run(step, batch)
    except Exception:
        try:
            worker.ops.card_memory()
        except RuntimeError as error:
            # After a fault such as an illegal access, CUDA refuses every call in the process.
            raise EngineDeadError(f"The card has failed: {error}") from error
        raise
