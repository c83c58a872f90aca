"""The cores and the memory that this process may really use, inside a container too."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within the affinity mask and the cgroup's quota. A second thread on a core gains nothing."""
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        cores = len(
            {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
        )
    else:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            # Rounded down: a pool that spins past its quota is stopped for whole periods.
            cores = min(cores, max(1, math.floor(int(fields[0]) / int(fields[1]))))
    return cores


def count_processors() -> int:
    """Hardware threads, within the affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping, or reaching a cgroup's limit."""
    # ZFS keeps its cache of files where the kernel does not count it as available.
    zfs = _read_counts(root / "proc/spl/kstat/zfs/arcstats")
    available: int = psutil.virtual_memory().available + max(0, zfs.get("size", 0) - zfs.get("c_min", 0))
    for folder in _cgroup_folders(root, "memory"):
        headroom = _headroom(folder, "memory.max", "memory.current")
        headroom = _headroom(folder, "memory.limit_in_bytes", "memory.usage_in_bytes") if headroom is None else headroom
        if headroom is not None:
            available = min(available, max(0, headroom + _reclaimable(folder)))
    return available


def obtainable_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken with swapping. Past them, the process is killed."""
    with warnings.catch_warnings():
        # psutil warns where it cannot count the pages swapped in and out.
        warnings.simplefilter("ignore")
        swap: int = psutil.swap_memory().free
    if sys.platform != "linux":
        # macOS and Windows compress memory, and enlarge their swap files on demand.
        swap += psutil.virtual_memory().total - psutil.virtual_memory().available
    limits = []
    for folder in _cgroup_folders(root, "memory"):
        if (headroom := _headroom(folder, "memory.swap.max", "memory.swap.current")) is not None:
            swap = min(swap, max(0, headroom))
        # Version 1 limits the sum of the two.
        if (headroom := _headroom(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")) is not None:
            limits.append(max(0, headroom + _reclaimable(folder)))
    return min([available_memory(root) + swap, *limits])


def address_space_limit() -> int | None:
    """That of `ulimit -v`. It counts what a process maps, used or not."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return None
    limit: int = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return None if limit == psutil.RLIM_INFINITY else limit


def address_space_left() -> int | None:
    limit = address_space_limit()
    return None if limit is None else max(0, limit - int(psutil.Process().memory_info().vms))


def describe_size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def release_free_memory() -> None:
    """Give back what loading has left free in the middle of the heap, which glibc would keep for good."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. Any of them may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for part in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / part


def _headroom(folder: Path, limit_file: str, usage_file: str) -> int | None:
    limit, usage = _read(folder / limit_file), _read(folder / usage_file)
    return int(limit) - int(usage) if limit.isdigit() and usage.isdigit() else None


def _reclaimable(folder: Path) -> int:
    """Cached files count as a cgroup's usage, and are given up on demand."""
    counts = _read_counts(folder / "memory.stat")
    kinds = ("active_file", "inactive_file", "slab_reclaimable")
    return sum(counts.get(f"total_{kind}", counts.get(kind, 0)) for kind in kinds)


def _read_counts(path: Path) -> dict[str, int]:
    """From lines that start with a name and end with a number."""
    lines = (line.split() for line in _read(path).splitlines())
    return {words[0]: int(words[-1]) for words in lines if words and words[-1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return ""
