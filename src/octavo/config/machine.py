"""The cores and the memory that this process may really use, inside a container too."""

from __future__ import annotations

import ctypes
import math
import os
import sys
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


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping, or reaching a cgroup's limit."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        usage = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and usage.isdigit():
            counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            # Cached files count as usage, and are given up on demand.
            cached = sum(int(counts.get(f"total_{k}", counts.get(k, 0))) for k in ("active_file", "inactive_file"))
            available = min(available, max(0, int(limit) - int(usage) + cached))
    return available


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


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return ""
