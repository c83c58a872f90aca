"""Chooses how many threads the cpu back end runs, and where.

A thread is bound to a set of cores, never to one, and only where a second engine that did the same would not crowd it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from octavo.config.machine import usable_cores
from octavo.config.topology import Core, CoreKind, listed_processors, may_bind, read_cores


class Place(NamedTuple):
    # The NUMA node that holds the thread's weights. -1 leaves that to the system.
    node: int = -1
    # Empty leaves the thread to the system.
    processors: tuple[int, ...] = ()


def cores_for(thread_count: int | None, root: Path = Path("/")) -> list[Core]:
    """Low-power cores are left out, unless the others are fewer than the threads that were asked for."""
    cores = read_cores(root)
    fast = [core for core in cores if core.kind < CoreKind.LOW_POWER]
    return fast if len(fast) >= (thread_count or 1) else cores


def default_thread_count(root: Path = Path("/")) -> int:
    usable = usable_cores(root)
    return min(usable, len(cores_for(None, root)) or usable)


def place_threads(thread_count: int, root: Path = Path("/")) -> list[Place]:
    """Threads of one node are neighbours, and the first, which does a step's serial work, has a fast core."""
    if not may_bind():
        return [Place()] * thread_count
    cores = cores_for(thread_count, root)
    nodes = {core.node for core in cores}
    # The system finds room for a small pool better than a fixed rule would.
    by_node = len(nodes) > 1 and thread_count >= max(2 * len(nodes), len(cores) / 4)
    # It also fills the fast cores first, so kinds matter only to a pool that takes them all.
    by_kind = thread_count == len(cores) and len({core.kind for core in cores}) > 1
    shuns_low_power = thread_count == len(cores) and len(cores) < len(read_cores(root))
    if not (by_node or by_kind or shuns_low_power or listed_processors()):
        return [Place()] * thread_count

    def group(core: Core) -> tuple[int, int]:
        return core.node if by_node else -1, core.kind if by_kind else 0

    processors: dict[tuple[int, int], tuple[int, ...]] = {}
    for core in cores:
        processors[group(core)] = (*processors.get(group(core), ()), *core.processors)
    groups = [group(cores[thread * len(cores) // thread_count]) for thread in range(thread_count)]
    return [Place(own[0], tuple(sorted(processors[own]))) for own in groups]


def describe_cores(cores: Sequence[Core]) -> str:
    """Such as "2 NUMA nodes, 8 efficiency cores". Empty where all cores are alike."""
    kinds, node_count = Counter(core.kind for core in cores), len({core.node for core in cores})
    parts = [f"{node_count} NUMA nodes"] * (node_count > 1)
    for kind, name in ((CoreKind.EFFICIENCY, "efficiency"), (CoreKind.LOW_POWER, "low-power")):
        parts += [f"{kinds[kind]} {name} cores"] * (kinds[kind] > 0)
    return ", ".join(parts)
