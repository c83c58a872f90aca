"""Which cores this process may use: their NUMA nodes and their kinds."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

from octavo.common.logs import logger

BINDING_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"

_LIST = re.compile(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*")


class CoreKind(IntEnum):
    PERFORMANCE = 0
    # Slower, but it finishes more tasks than it delays.
    EFFICIENCY = 1
    # Less than half as fast, or outside the shared cache. Every op would wait for its last task.
    LOW_POWER = 2


@dataclass(frozen=True, order=True)
class Core:
    node: int
    kind: CoreKind
    # Its logical processors. Empty where the system binds no threads.
    processors: tuple[int, ...]


def read_cores(root: Path = Path("/")) -> list[Core]:
    """Those within the affinity mask and vLLM's variable, by node and then by kind. Empty if unknown."""
    if not hasattr(os, "sched_getaffinity"):
        return _mac_cores() if sys.platform == "darwin" else []
    allowed = set().union(*listed_processors()) or os.sched_getaffinity(0)
    folders = {processor: root / f"sys/devices/system/cpu/cpu{processor}" for processor in sorted(allowed)}
    siblings: dict[str, tuple[int, ...]] = {}
    for processor, folder in folders.items():
        name = _read(folder / "topology/thread_siblings_list") or str(processor)
        siblings[name] = (*siblings.get(name, ()), processor)
    kinds = _read_kinds({own[0]: folders[own[0]] for own in siblings.values()}, root)
    return sorted(Core(_read_node(folders[own[0]]), kinds[own[0]], own) for own in siblings.values())


def listed_processors() -> list[set[int]]:
    """vLLM's variable has a list for each rank, as in 0-15|16-31. The affinity mask goes first."""
    text = _binding()
    if text in ("", "auto", "all", "nobind") or not hasattr(os, "sched_getaffinity"):
        return []
    lists = [_parse_list(part) & os.sched_getaffinity(0) for part in text.split("|")]
    if all(map(_parse_list, text.split("|"))) and any(lists):
        return lists
    _warn_once(text)
    return []


def may_bind() -> bool:
    return hasattr(os, "sched_getaffinity") and _binding() != "nobind"


@cache
def _warn_once(binding: str) -> None:
    logger.warning(
        "%s=%s lists no processors that this process may use, and has no effect. "
        "Give auto, nobind, or a list for each rank such as 0-15|16-31.",
        *(BINDING_VARIABLE, binding),
    )


def _binding() -> str:
    return os.environ.get(BINDING_VARIABLE, "").replace(" ", "")


def _read_node(folder: Path) -> int:
    return next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)


def _read_kinds(folders: dict[int, Path], root: Path) -> dict[int, CoreKind]:
    # Arm gives each core's speed. Intel lists its small cores, and the low-power ones have no third cache.
    capacities = {processor: int(_read(folder / "cpu_capacity") or 1024) for processor, folder in folders.items()}
    best = max(capacities.values())
    small = _parse_list(_read(root / "sys/devices/cpu_atom/cpus"))
    small |= _parse_list(_read(root / "sys/devices/cpu_lowpower/cpus"))
    cached = {processor for processor, folder in folders.items() if (folder / "cache/index3").exists()}

    def kind(processor: int) -> CoreKind:
        if processor in small:
            return CoreKind.LOW_POWER if cached and processor not in cached else CoreKind.EFFICIENCY
        speed = capacities[processor] / max(best, 1)
        return CoreKind.LOW_POWER if speed < 0.5 else CoreKind.EFFICIENCY if speed < 0.8 else CoreKind.PERFORMANCE

    return {processor: kind(processor) for processor in folders}


def _mac_cores() -> list[Core]:
    cores = []
    for level in range(int.from_bytes(_sysctl("hw.nperflevels"), sys.byteorder)):
        # Apple's efficiency cores have about a third of the others' speed.
        is_slow = _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
        count = int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), sys.byteorder)
        cores += [Core(0, CoreKind.LOW_POWER if is_slow else CoreKind.PERFORMANCE, ())] * count
    return cores


def _sysctl(name: str) -> bytes:
    """Empty if there is no such key."""
    if sys.platform != "darwin":
        return b""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _parse_list(text: str) -> set[int]:
    """Such as 0-3,8. Empty if it is anything else."""
    if not _LIST.fullmatch(text):
        return set()
    ranges = (part.split("-") for part in text.split(","))
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""
