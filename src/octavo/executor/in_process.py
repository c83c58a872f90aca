"""The executors for one device."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from octavo.config.machine import release_free_memory
from octavo.errors import EngineDeadError
from octavo.executor.step_processor import StepProcessor
from octavo.executor.worker import Worker
from octavo.ops.interface import Batch, Ops
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.step import ChunkResult, Step


class InProcessExecutor:
    """Runs steps on the caller's thread. On a CPU, any other thread would take a core from the kernels."""

    max_steps_in_flight = 1
    runs_ahead = True
    is_pinging = False

    def __init__(
        self,
        worker: Worker,
        processor: StepProcessor,
        before_kernels: Callable[[], None] | None = None,
        *,
        drafts_with_kernels: bool = False,
        storage: Storage | None = None,
    ) -> None:
        """`before_kernels` is called when a step's Python is done, or ahead of it if that runs a model for drafts."""
        self._before_inputs = before_kernels if drafts_with_kernels else None
        self._before_run = None if drafts_with_kernels else before_kernels
        self._parts: tuple[Worker, StepProcessor] | None = (worker, processor)
        # For a prefix cache on disk.
        self.storage = storage
        self.block_count = worker.report.block_count
        self.is_on_gpu = worker.report.is_on_gpu

    @property
    def ops(self) -> Ops:
        return self._open_parts()[0].ops

    @property
    def progress(self) -> int:
        parts = self._parts
        return 0 if parts is None else parts[0].progress

    def ping(self) -> None:
        """There is no other process."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """It can fail only in a step."""

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        future: Future[list[ChunkResult]] = Future()
        try:
            worker, processor = self._open_parts()
            batch = processor.pack(step)
            if self._before_inputs is not None:
                self._before_inputs()
            future.set_result(_run(worker, processor, step, batch, self._before_run))
        except Exception as error:
            future.set_exception(error)
        return future

    def release_scratch(self) -> None:
        self._open_parts()[0].release_scratch()

    def close(self) -> None:
        if self._parts is None:
            return
        ops = weakref.ref(self._parts[0].ops)
        self._parts = None
        # A Transformers module is in a cycle, as are an eager tower and the traceback of a failed step. Each holds the
        # back end.
        if ops() is not None:
            gc.collect()
        release_free_memory()

    def _open_parts(self) -> tuple[Worker, StepProcessor]:
        if self._parts is None:
            raise EngineDeadError("The engine is closed.")
        return self._parts


class OverlappingExecutor(InProcessExecutor):
    """Drives a GPU from its own thread. The caller meanwhile makes text, and schedules and packs the next step."""

    def __init__(self, worker: Worker, processor: StepProcessor, *, runs_ahead: bool = True) -> None:
        super().__init__(worker, processor)
        self.max_steps_in_flight = 2 if runs_ahead else 1
        self._thread = ThreadPoolExecutor(1, "octavo-gpu")

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        worker, processor = self._open_parts()
        return self._thread.submit(_run_on_gpu, worker, processor, step, processor.pack(step))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        super().close()
        torch.cuda.empty_cache()


def _run(
    worker: Worker, processor: StepProcessor, step: Step, batch: Batch, before_run: Callable[[], None] | None = None
) -> list[ChunkResult]:
    prepared = processor.prepare_inputs(step, batch)
    if before_run is not None:
        before_run()
    return processor.process_outputs(prepared, worker.run(prepared.model_input))


def _run_on_gpu(worker: Worker, processor: StepProcessor, step: Step, batch: Batch) -> list[ChunkResult]:
    try:
        with worker.ops.activate():
            return _run(worker, processor, step, batch)
    except Exception:
        try:
            worker.ops.gpu_memory()
        except RuntimeError as error:
            # After a fault such as an illegal access, CUDA refuses every call in the process.
            raise EngineDeadError(f"The GPU has failed: {error}") from error
        raise
