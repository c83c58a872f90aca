"""The Ray actor around a rank. It loads torch only after it has its variables and its cores."""

from __future__ import annotations

import os
import pickle
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import psutil
import ray

from octavo.common.version import __version__
from octavo.config.machine import usable_cores
from octavo.executor.distributed.cluster import RankAssignment, portable_error
from octavo.executor.distributed.cores import allocate_cores, bind_to

if TYPE_CHECKING:
    from octavo.executor.distributed.rank import Rank

# Pings have a thread of their own, so that a busy rank answers them.
PING_GROUP = "pings"


class RankActor:
    def __init__(self, number: int, variables: dict[str, str], folder: str | None) -> None:
        self._number = number
        os.environ.update(variables)
        # A relative path then means what it does to the driver, wherever the machines share that folder.
        if folder is not None:
            with suppress(OSError):
                os.chdir(folder)

    def version(self) -> str:
        return __version__

    def assign(self, position: int, local_rank_count: int, cpu_count: int, thread_count: int | None) -> RankAssignment:
        """Each of the node's ranks holds `cpu_count` of Ray's CPUs, or none if it runs on a GPU."""
        processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
        if cpu_count * local_rank_count >= processors:
            allocation = allocate_cores(local_rank_count, thread_count)[position]
            bind_to(allocation.cores)
            return RankAssignment(None, allocation.cores, allocation.thread_count, local_rank_count)
        # Ray does not say which CPUs it has reserved, so the rank stays unbound: other jobs may be using the rest.
        cores = max(1, usable_cores() // local_rank_count)
        return RankAssignment(None, None, thread_count or min(cpu_count or cores, cores), local_rank_count)

    def call(self, request: bytes) -> bytes:
        """Bytes both ways, because Ray would make arrays read-only and wrap errors in classes of its own."""
        try:
            method, arguments = pickle.loads(request)
            return pickle.dumps((getattr(self._rank, method)(*arguments), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return pickle.dumps((None, portable_error(error, self._number)))

    @ray.method(concurrency_group=PING_GROUP)
    def ping(self) -> tuple[int, int]:
        """The rank's progress and its count of collectives. It must not be the first to make the rank."""
        return (self._rank.progress, self._rank.collective_count) if "_rank" in vars(self) else (0, 0)

    @cached_property
    def _rank(self) -> Rank:
        from octavo.executor.distributed.rank import Rank

        return Rank()
