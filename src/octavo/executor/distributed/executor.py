"""Starts the ranks, and runs each replica's steps on its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from octavo.config.rank import parallel_ranks
from octavo.errors import EngineDeadError
from octavo.executor.distributed.cluster import RankHandle
from octavo.executor.distributed.launch import launch
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelOutput
from octavo.executor.processors import make_processor
from octavo.executor.worker import WorkerReport
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import ChunkResult, Step

# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_WAIT_SECONDS = 0.2
# When a rank dies, its peers' collectives fail too. The true cause has this long to arrive.
_CAUSE_SECONDS = 1.0


class Ranks:
    """All the processes of an engine. If one fails, all do: a rank that skips a collective hangs its peers."""

    def __init__(self, plan: ModelPlan, count: int) -> None:
        self._lock = threading.Lock()
        self._watchers: list[Callable[[str], None]] = []
        self._has_failed = threading.Event()
        self.failure: str | None = None
        self.cluster = launch(plan.arguments, count, self.fail)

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
    """A sequence's next sample request is built here from its last token, so no step runs ahead of that token."""

    runs_ahead = False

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
        self.max_steps_in_flight = plan.arguments.pipeline_parallel_size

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
        prepared = self._processor.prepare_inputs(step, self._processor.pack(step))
        # Images are large, and only the first stage reads them.
        later_input = replace(prepared.model_input, admitted=[])
        replies = {
            number: handle.call("run", prepared.model_input if number in self._first_stage else later_input)
            for number, handle in self._handles.items()
        }
        return self._collect(prepared, replies)

    def release_scratch(self) -> None:
        for handle in self._handles.values():
            handle.call("release_scratch")

    def close(self) -> None:
        self._ranks.cluster.close()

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
    arguments = plan.arguments
    layout = parallel_ranks(arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    count = len(layout) * arguments.data_parallel_size
    ranks = Ranks(plan, count)
    try:
        handles: Sequence[RankHandle] = ranks.cluster.ranks
        rendezvous_list = _wait(
            [handle.call("open_rendezvous", ranks.cluster.folder) for handle in handles[:: len(layout)]]
        )
        members = zip(handles, layout * arguments.data_parallel_size, strict=True)
        _wait([handle.call("plan", arguments, parallel_rank, handle.assignment) for handle, parallel_rank in members])
        reports: list[WorkerReport] = _wait(
            [handle.call("load", rendezvous_list[number // len(layout)]) for number, handle in enumerate(handles)]
        )
        smallest = min(reports, key=lambda report: report.block_count)
        _wait([handle.call("allocate", smallest.block_count) for handle in handles])
    except BaseException:
        ranks.cluster.close()
        raise
    report = replace(reports[0], block_count=smallest.block_count, max_model_len=smallest.max_model_len)
    replicas = [range(first, first + len(layout)) for first in range(0, count, len(layout))]
    return report, [DistributedExecutor(plan, ranks, numbers, report) for numbers in replicas]


def _wait(futures: list[Future[Any]]) -> list[Any]:
    """Raises the first failure, and does not wait for the ranks that it has left hanging."""
    while True:
        done, pending = wait(futures, _WAIT_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
