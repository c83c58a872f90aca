"""Divides a machine's cores among the ranks on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import psutil

from octavo.common.logs import logger
from octavo.config.machine import usable_cores
from octavo.config.placement import cores_for
from octavo.config.topology import listed_processors, may_bind

# The logical processors of one physical core.
_Core = tuple[int, ...]


@dataclass(frozen=True)
class CoreAllocation:
    # Logical processors. None leaves the rank to the system's scheduler.
    cores: tuple[int, ...] | None
    thread_count: int


def allocate_cores(rank_count: int, thread_count: int | None, root: Path = Path("/")) -> list[CoreAllocation]:
    """Divides this process's cores among the ranks. `thread_count` is what the user asked for each.

    Every core is given out even if fewer threads will run, so that two engines do not crowd onto the first few.
    """
    least = thread_count or 1
    chosen = cores_for(rank_count * least, root)
    usable = min(usable_cores(root), len(chosen)) if chosen else usable_cores(root)
    if rank_count * least > usable:
        logger.warning(
            "%d ranks run %d threads on %d cores, and will be slow. Use fewer ranks or a lower --num-threads.",
            *(rank_count, rank_count * least, usable),
        )
    nodes = [[core.processors for core in node] for _, node in groupby(chosen, lambda core: core.node)]
    cores = [core for node in nodes for core in node]
    if rank_count * least > len(cores) or not may_bind():
        return [CoreAllocation(None, thread_count or max(1, usable // rank_count))] * rank_count
    allocations = _cut_as_listed(cores, rank_count)
    if not allocations:
        allocations = _cut_within_nodes(nodes, rank_count)
        if rank_count < len(nodes) or min(map(len, allocations)) < least:
            allocations = _cut(cores, rank_count)
    return [
        # A cgroup's quota may pay for fewer cores than there are.
        CoreAllocation(
            tuple(sorted(sum(allocation, ()))), thread_count or max(1, len(allocation) * usable // len(cores))
        )
        for allocation in allocations
    ]


def bind_to(cores: Sequence[int] | None) -> None:
    """Binds every thread of this process. Call it before torch loads, which sizes its pools by what it finds."""
    if cores is not None and hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def _cut_as_listed(cores: list[_Core], rank_count: int) -> list[list[_Core]]:
    """Empty unless vLLM's variable has a list for each rank."""
    parts = ([tuple(listed.intersection(core)) for core in cores] for listed in listed_processors())
    allocations = [list(filter(None, part)) for part in parts]
    return allocations if len(allocations) == rank_count and all(allocations) else []


def _cut_within_nodes(nodes: list[list[_Core]], rank_count: int) -> list[list[_Core]]:
    """No rank straddles two NUMA nodes, so the weights that it touches first stay near it."""
    counts = [0] * len(nodes)
    for _ in range(rank_count):
        emptiest = max(range(len(nodes)), key=lambda node: (len(nodes[node]) / (counts[node] + 1), -counts[node]))
        counts[emptiest] += 1
    return [allocation for node, count in zip(nodes, counts, strict=True) for allocation in _cut(node, count)]


def _cut(cores: list[_Core], count: int) -> list[list[_Core]]:
    return [cores[len(cores) * part // count : len(cores) * (part + 1) // count] for part in range(count)]
