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
from octavo.executor.distributed.cores import bind_to, share_cores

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

    def assign(self, position: int, sharers: int, cpu_count: int, thread_count: int | None) -> RankAssignment:
        """This rank is one of `sharers` on its node, and each holds `cpu_count` of Ray's CPUs, or none on a GPU."""
        processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
        if cpu_count * sharers >= processors:
            share = share_cores(sharers, thread_count)[position]
            bind_to(share.cores)
            return RankAssignment(None, share.cores, share.thread_count, sharers)
        # Ray counts processors and does not name them, so ranks bound to a part of a node might meet its other tenants.
        cores = max(1, usable_cores() // sharers)
        return RankAssignment(None, None, thread_count or min(cpu_count or cores, cores), sharers)

    def call(self, request: bytes) -> bytes:
        """Bytes both ways, because Ray would make arrays read-only and wrap errors in classes of its own."""
        try:
            method, arguments = pickle.loads(request)
            return pickle.dumps((getattr(self._rank, method)(*arguments), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return pickle.dumps((None, portable_error(error, self._number)))

    @ray.method(concurrency_group=PING_GROUP)
    def ping(self) -> int:
        """The rank's progress. It must not be the first to make the rank."""
        return self._rank.progress if "_rank" in vars(self) else 0

    @cached_property
    def _rank(self) -> Rank:
        from octavo.executor.distributed.rank import Rank

        return Rank()
