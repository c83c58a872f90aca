"""The `mp` executor's ranks: child processes on this machine, spoken to over pipes."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence

from octavo.config.arguments import EngineArgs
from octavo.config.machine import usable_cores
from octavo.executor.distributed.cluster import RankAssignment
from octavo.executor.distributed.cores import allocate_cores
from octavo.executor.distributed.rank_process import RankProcess

_RANK_MODULE = "octavo.executor.distributed.rank"
_CLOSED = "The ranks have been stopped."
# A killed process can take a while to give a GPU's memory back.
_EXIT_SECONDS = 10.0


def launch_processes(arguments: EngineArgs, count: int, on_death: Callable[[str], None]) -> Processes:
    if _runs_on_gpus(arguments):
        # Unbound, because NCCL moves its threads to the cores nearest to each GPU.
        assignments = [RankAssignment(number, None, max(1, usable_cores() // count), count) for number in range(count)]
    else:
        assignments = [
            RankAssignment(None, allocation.cores, allocation.thread_count, count)
            for allocation in allocate_cores(count, arguments.num_threads)
        ]
    return Processes(assignments, on_death)


def _runs_on_gpus(arguments: EngineArgs) -> bool:
    if arguments.device == "cpu" or arguments.backend in ("cpu", "reference"):
        return False
    from octavo.ops.gpu_choice import usable_gpus
    from octavo.ops.hardware import read_environment

    environment = read_environment()
    return bool(environment.gpus and usable_gpus(arguments, environment, []))


class Processes:
    """When one rank dies all are stopped, because a rank that has lost a peer would wait for it for ever."""

    def __init__(
        self, assignments: Sequence[RankAssignment], on_death: Callable[[str], None], module: str = _RANK_MODULE
    ) -> None:
        """Each process makes the `Rank` of `module`."""
        self._on_death = on_death
        self._owner_id = os.getpid()
        # Acquired, and never released, by the first death or the first `close`.
        self._first_end = threading.Lock()
        self.folder = tempfile.mkdtemp(prefix="octavo-")
        self.ranks: list[RankProcess] = []
        self._is_launched = threading.Event()
        try:
            for number, assignment in enumerate(assignments):
                self.ranks.append(RankProcess(number, assignment, module, self.folder, self._on_rank_exit))
        except BaseException:
            self.close()
            raise
        finally:
            self._is_launched.set()

    def close(self) -> None:
        # A fork of the driver runs the same exit hooks, and the ranks are not its own.
        if os.getpid() == self._owner_id:
            self._first_end.acquire(blocking=False)
            self._end(_CLOSED)

    def _on_rank_exit(self, rank: RankProcess) -> None:
        if not self._first_end.acquire(blocking=False):
            return
        self._is_launched.wait()
        message = rank.describe_death()
        # Before `on_death`, which may well close the cluster, and so give the futures a poorer reason.
        for each in self.ranks:
            each.refuse_calls(message)
        try:
            self._on_death(message)
        finally:
            self._end(message)

    def _end(self, reason: str) -> None:
        for rank in self.ranks:
            rank.refuse_calls(reason)
            rank.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank in self.ranks:
            rank.fail_pending()
        for rank in self.ranks:
            rank.has_exited.wait(max(0.0, deadline - time.monotonic()))
        shutil.rmtree(self.folder, ignore_errors=True)
