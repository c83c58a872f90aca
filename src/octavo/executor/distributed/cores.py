"""Divides a machine's cores among the ranks on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from octavo.common.logs import logger
from octavo.config.machine import usable_cores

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
    usable, least = usable_cores(root), thread_count or 1
    if rank_count * least > usable:
        logger.warning(
            "%d ranks run %d threads on %d cores, and will be slow. Use fewer ranks or a lower --num-threads.",
            *(rank_count, rank_count * least, usable),
        )
    nodes = _cores_by_node(root)
    cores = [core for node in nodes for core in node]
    if rank_count * least > len(cores):
        return [CoreAllocation(None, thread_count or max(1, usable // rank_count))] * rank_count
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


def _cores_by_node(root: Path) -> list[list[_Core]]:
    """Empty where the system does not say which processors share a core."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    nodes: dict[int, dict[str, _Core]] = {}
    for processor in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{processor}"
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        siblings = str(processor)
        with suppress(OSError):
            siblings = (folder / "topology/thread_siblings_list").read_text("utf-8").strip() or siblings
        cores = nodes.setdefault(node, {})
        cores[siblings] = (*cores.get(siblings, ()), processor)
    return [list(nodes[node].values()) for node in sorted(nodes)]


def _cut_within_nodes(nodes: list[list[_Core]], rank_count: int) -> list[list[_Core]]:
    """No rank straddles two NUMA nodes, so the weights that it touches first stay near it."""
    counts = [0] * len(nodes)
    for _ in range(rank_count):
        emptiest = max(range(len(nodes)), key=lambda node: (len(nodes[node]) / (counts[node] + 1), -counts[node]))
        counts[emptiest] += 1
    return [allocation for node, count in zip(nodes, counts, strict=True) for allocation in _cut(node, count)]


def _cut(cores: list[_Core], count: int) -> list[list[_Core]]:
    return [cores[len(cores) * part // count : len(cores) * (part + 1) // count] for part in range(count)]
