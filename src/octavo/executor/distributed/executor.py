"""Starts the ranks, and runs each replica's steps on its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from octavo.config.arguments import EngineArgs
from octavo.config.rank import parallel_ranks
from octavo.errors import ConfigurationError, EngineDeadError
from octavo.executor.distributed.cluster import RankHandle
from octavo.executor.distributed.launch import launch
from octavo.executor.distributed.stalls import StallLimit
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelOutput
from octavo.executor.processors import make_processor
from octavo.executor.worker import WorkerReport
from octavo.ops.hardware import Gpu
from octavo.ops.interface import Batch
from octavo.ops.notes import log_notes
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import ChunkResult, Step

# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_WAIT_SECONDS = 0.2
# When a rank dies, its peers' collectives fail too. The true cause has this long to arrive.
_CAUSE_SECONDS = 1.0
_DEFAULT_TIMEOUT_SECONDS = 600


class Ranks:
    """All the processes of an engine. If one fails, all do: a rank that skips a collective hangs its peers."""

    def __init__(self, arguments: EngineArgs) -> None:
        self._lock = threading.Lock()
        self._watchers: list[Callable[[str], None]] = []
        self._has_failed = threading.Event()
        self.failure: str | None = None
        self.cluster = launch(arguments, arguments.rank_count, self.fail)
        size = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
        self.replicas = [range(first, first + size) for first in range(0, arguments.rank_count, size)]
        handles = [[self.cluster.ranks[number] for number in numbers] for numbers in self.replicas]
        seconds = arguments.distributed_timeout_seconds or _DEFAULT_TIMEOUT_SECONDS
        self.stall_limit = StallLimit(handles, arguments.tensor_parallel_size, seconds, self._give_up)

    def close(self) -> None:
        self.stall_limit.close()
        self.cluster.close()

    def _give_up(self, message: str) -> None:
        self.fail(message)
        self.close()

    def watch(self, on_failure: Callable[[str], None]) -> None:
        with self._lock:
            self._watchers.append(on_failure)
            failure = self.failure
        if failure is not None:
            on_failure(failure)

    def fail(self, message: str) -> None:
        with self._lock:
            if self.failure is not None:
                return
            self.failure, watchers = message, list(self._watchers)
        self._has_failed.set()
        for watcher in watchers:
            watcher(message)

    def fail_step(self, number: int, error: BaseException) -> EngineDeadError:
        if isinstance(error, EngineDeadError):
            self.fail(str(error))
        elif not self._has_failed.wait(_CAUSE_SECONDS):
            self.fail(f"Rank {number} failed in a step: {error}")
        return EngineDeadError(self.failure)


class DistributedExecutor:
    """A sequence's next sample request is built here from its last token.

    For GPUs, a thread does that as soon as the token arrives, while the caller makes text, and schedules and packs the
    step after. A pipeline is kept busy with other sequences instead, and ranks on a CPU have no core to spare.
    """

    def __init__(self, plan: ModelPlan, ranks: Ranks, numbers: range, report: WorkerReport) -> None:
        self._ranks = ranks
        self._handles = {number: ranks.cluster.ranks[number] for number in numbers}
        self._first_stage = numbers[: plan.arguments.tensor_parallel_size]
        self._pings: list[Future[None]] = []
        self._ops = ReferenceOps()
        self._processor = make_processor(plan, self._ops)
        self._lock = threading.Lock()
        self.block_count = report.block_count
        self.is_on_gpu = report.is_on_gpu
        stage_count = plan.arguments.pipeline_parallel_size
        # With draft tokens, a step's length is known only once the step before has completed.
        self.runs_ahead = report.is_on_gpu and stage_count == 1 and plan.speculation is None
        self.max_steps_in_flight = 2 if self.runs_ahead else stage_count
        self._thread = ThreadPoolExecutor(1, "octavo-steps")

    @property
    def progress(self) -> int:
        """A rank that hangs soon leaves the others waiting, so the sum stands still too."""
        return self._ops.progress + sum(handle.progress for handle in self._handles.values())

    @property
    def is_pinging(self) -> bool:
        return not all(reply.done() for reply in self._pings)

    def ping(self) -> None:
        if not self.is_pinging:
            self._pings = [handle.call("ping") for handle in self._handles.values()]

    def watch(self, on_failure: Callable[[str], None]) -> None:
        self._ranks.watch(on_failure)

    def submit(self, step: Step) -> Future[list[ChunkResult]]:
        if self._ranks.failure is not None:
            raise EngineDeadError(self._ranks.failure)
        batch = self._processor.pack(step)
        if self.runs_ahead:
            return self._thread.submit(lambda: self._start(step, batch).result())
        return self._start(step, batch)

    def release_scratch(self) -> None:
        for handle in self._handles.values():
            handle.call("release_scratch")

    def close(self) -> None:
        self._ranks.close()
        self._thread.shutdown(wait=False)

    def _start(self, step: Step, batch: Batch) -> Future[list[ChunkResult]]:
        prepared = self._processor.prepare_inputs(step, batch)
        # Images are large, and only the first stage reads them.
        later_input = replace(prepared.model_input, admitted=[])
        replies = {
            number: handle.call("run", prepared.model_input if number in self._first_stage else later_input)
            for number, handle in self._handles.items()
        }
        return self._collect(prepared, replies)

    def _collect(self, prepared: Any, replies: dict[int, Future[ModelOutput]]) -> Future[list[ChunkResult]]:
        results: Future[list[ChunkResult]] = Future()
        model_output, missing = ModelOutput(), set(replies)

        def take(number: int, reply: Future[ModelOutput]) -> None:
            # Several ranks may fail, and only the first failure is reported.
            with suppress(InvalidStateError):
                if error := reply.exception():
                    results.set_exception(self._ranks.fail_step(number, error))
                    return
                with self._lock:
                    model_output.add(reply.result())
                    missing.remove(number)
                    if missing:
                        return
                    try:
                        chunk_results = self._processor.process_outputs(prepared, model_output)
                    except Exception as error:
                        results.set_exception(error)
                        return
                results.set_result(chunk_results)

        for number, reply in replies.items():
            reply.add_done_callback(lambda done, number=number: take(number, done))  # type: ignore[misc]
        return results


def start_ranks(plan: ModelPlan) -> tuple[WorkerReport, list[DistributedExecutor]]:
    """The report is the first rank's, with the cache that every rank can hold."""
    ranks = Ranks(plan.arguments)
    try:
        report = _load(plan.arguments, ranks)
    except BaseException as error:
        ranks.close()
        if isinstance(error, EngineDeadError) and ranks.failure is not None:
            raise EngineDeadError(ranks.failure) from None
        raise
    return report, [DistributedExecutor(plan, ranks, numbers, report) for numbers in ranks.replicas]


def _load(arguments: EngineArgs, ranks: Ranks) -> WorkerReport:
    layout = parallel_ranks(arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    handles, stall_limit = ranks.cluster.ranks, ranks.stall_limit
    rendezvous_list = _wait(
        [handle.call("open_rendezvous", ranks.cluster.folder) for handle in handles[:: len(layout)]]
    )
    members = zip(handles, layout * arguments.data_parallel_size, strict=True)
    gpus = _wait(
        [handle.call("plan", arguments, parallel_rank, handle.assignment) for handle, parallel_rank in members]
    )
    oldest = _find_oldest(handles, gpus)
    notes = _wait([handle.call("choose", gpu, oldest) for handle, gpu in zip(handles, gpus, strict=True)])
    log_notes(note for own in notes for note in own)
    stall_limit.is_suspended = False
    _wait([handle.call("connect", rendezvous_list[number // len(layout)]) for number, handle in enumerate(handles)])
    stall_limit.is_suspended = True
    _wait([handle.call("load") for handle in handles])
    stall_limit.is_suspended = False
    reports: list[WorkerReport] = _wait([handle.call("measure") for handle in handles])
    smallest = min(reports, key=lambda report: report.block_count)
    _wait([handle.call("allocate", smallest.block_count) for handle in handles])
    return replace(reports[0], block_count=smallest.block_count, max_model_len=smallest.max_model_len)


def _find_oldest(handles: Sequence[RankHandle], gpus: Sequence[Gpu | None]) -> Gpu | None:
    if any(gpus) and not all(gpus):
        raise ConfigurationError(
            f"{handles[gpus.index(None)].name} has no usable GPU, and other ranks have one. "
            "Run `octavo doctor` on its machine to see why, or pass --device cpu."
        )
    return min(filter(None, gpus), key=lambda gpu: gpu.capability, default=None)


def _wait(futures: list[Future[Any]]) -> list[Any]:
    """Raises the first failure, and does not wait for the ranks that it has left hanging."""
    while True:
        done, pending = wait(futures, _WAIT_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
