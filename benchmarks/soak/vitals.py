"""What the system, /metrics and the log say of a server."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import PATIENCE_SECONDS, Server


@dataclass(frozen=True)
class Vitals:
    resident_bytes: int
    # Of the largest process that the server has started.
    child_bytes: int
    socket_count: int
    file_count: int
    thread_count: int
    child_count: int
    # By name, without "vllm:" and with any finish reason.
    metrics: dict[str, float]

    @property
    def sequence_count(self) -> float:
        return self.metrics["num_requests_running"] + self.metrics["num_requests_waiting"]

    @property
    def cache_usage(self) -> float:
        return self.metrics["kv_cache_usage_perc"]

    def __str__(self) -> str:
        return (
            f"{self.resident_bytes / 1e6:.1f} MB, {self.socket_count} sockets, {self.file_count} open files, "
            f"{self.thread_count} threads, {self.child_count} children of up to {self.child_bytes / 1e6:.1f} MB, "
            f"{self.sequence_count:.0f} sequences, {self.cache_usage:.0%} of the cache"
        )


def read_vitals(server: Server) -> Vitals:
    with build_opener(ProxyHandler({})).open(f"{server.url}/metrics", timeout=PATIENCE_SECONDS) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    metrics = {
        f"{sample.name.removeprefix('vllm:')} {sample.labels.get('finished_reason', '')}".strip(): sample.value
        for family in families
        for sample in family.samples
    }
    # Lets the server close the connection that asked.
    time.sleep(0.1)
    process = psutil.Process(server.process.pid)
    children = [child.memory_info().rss for child in process.children()]
    return Vitals(
        resident_bytes=process.memory_info().rss,
        child_bytes=max(children, default=0),
        socket_count=_count_sockets(process),
        file_count=process.num_fds(),
        thread_count=process.num_threads(),
        child_count=len(children),
        metrics=metrics,
    )


def _count_sockets(process: psutil.Process) -> int:
    """The system's table of connections would lack those that were reset."""
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += link.is_socket()
    return count


def poll_vitals(server: Server, is_done: Callable[[Vitals], bool], seconds: float) -> Vitals:
    """Returns the first reading that passes the check, or the last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not is_done(vitals := read_vitals(server)) and time.monotonic() < deadline:
        pass
    return vitals


def end_and_read_log(server: Server) -> list[str]:
    server.process.kill()
    server.wait_for_log(None)
    return server.log


def slope(readings: list[int]) -> float:
    """The growth from one reading to the next: the median slope of all pairs, which one stray reading cannot move."""
    pairs = itertools.combinations(enumerate(readings), 2)
    return statistics.median((later - earlier) / (end - start) for (start, earlier), (end, later) in pairs)
