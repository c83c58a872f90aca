"""Runs a plan's scenarios against a server whose cache is far too small, and then checks it for leaks."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.soak.faults import MAX_BODY_BYTES, MAX_JSON_VALUES
from benchmarks.soak.plan import Plan
from benchmarks.soak.questions import COMPLETIONS
from benchmarks.soak.scenarios import STAGES, Client, Scenario
from benchmarks.soak.vitals import Vitals, end_and_read_log, poll_vitals, read_vitals, slope
from benchmarks.soak.wire import Connection, http_request
from tests.support.server import PATIENCE_SECONDS, running_server

CACHE_BLOCKS = 80
_CROWDED = [
    f"--num-gpu-blocks-override={CACHE_BLOCKS}",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=128",
    "--max-loras=2",
    "--num-threads=2",
    f"--max-body-bytes={MAX_BODY_BYTES}",
    f"--max-json-values={MAX_JSON_VALUES}",
]
_ROUND_REQUESTS = 500
_FEWEST_ROUNDS = 4
# A stalled server fails every client at once, so this bounds the run's time too.
_MOST_FAILURES = 20
# Half of the leak that must be caught.
_MOST_BYTES_A_REQUEST = 500
# After a shorter warm-up the heap is still growing to its working size, and may add this much.
_FULL_WARM_UP_REQUESTS, _COLD_HEAP_BYTES = 4000, 15_000_000
# A pool starts a thread or a process only when all of its others are busy, which may first happen late.
_POOL_SLACK = 32


@dataclass
class Report:
    figures: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def soak(
    plan: Plan, client_count: int, tell: Callable[[str], object] = print, cleanup_seconds: float = PATIENCE_SECONDS
) -> Report:
    report, numbered = Report(), list(enumerate(plan.scenarios))
    round_count = max(_FEWEST_ROUNDS, len(numbered) // max(_ROUND_REQUESTS, 2 * client_count))
    # Requests with several choices fill it now and then.
    queue_size = client_count
    # The free memory in the threads' own heaps comes and goes by more than the leak that must be caught.
    environment = {"MALLOC_ARENA_MAX": "1", **os.environ}
    with running_server(
        *plan.arguments, *_CROWDED, f"--max-num-queued-reqs={queue_size}", environment=environment
    ) as server:
        server.client.close()
        started, history = time.monotonic(), [read_vitals(server)]
        try:
            for index in range(round_count):
                scenarios = numbered[index * len(numbered) // round_count : (index + 1) * len(numbered) // round_count]
                asyncio.run(_run_clients(server.url, client_count, iter(scenarios), report))
                history.append(poll_vitals(server, lambda now: now.sequence_count == 0, PATIENCE_SECONDS))
                tell(f"{scenarios[-1][0] + 1:6} requests: {history[-1]}")
                if len(report.failures) >= _MOST_FAILURES or history[-1].sequence_count:
                    report.failures.append(f"The run was cut short, with {history[-1]}.")
                    break
            else:
                report.figures.append(
                    f"{len(numbered):,} requests from {client_count} clients in {time.monotonic() - started:.0f} s"
                )
                last = poll_vitals(server, lambda now: not _leftovers(history[0], now), cleanup_seconds)
                _judge_traffic(report, plan, last)
                _check_for_leaks(report, [*history[:-1], last], len(numbered) / round_count)
                asyncio.run(_fill_queue(server.url, queue_size, report))
        except OSError as error:
            report.failures.append(f"The server no longer answers ({error}). Its exit code is {server.process.poll()}.")
        _judge_log(report, end_and_read_log(server))
    return report


async def _run_clients(url: str, count: int, scenarios: Iterator[tuple[int, Scenario]], report: Report) -> None:
    async def run_client() -> None:
        with closing(Connection(url)) as connection:
            for number, scenario in scenarios:
                if len(report.failures) >= _MOST_FAILURES:
                    return
                try:
                    await asyncio.wait_for(scenario.run(Client(url, connection, report.counts)), PATIENCE_SECONDS)
                except Exception as error:
                    report.failures.append(f"Request {number}: {type(error).__name__}: {error}\n  {scenario}")
                    connection.close()

    await asyncio.gather(*(run_client() for _ in range(count)))


async def _fill_queue(url: str, queue_size: int, report: Report) -> None:
    """Fills the whole queue with one request, which fails if an earlier one left a reservation behind."""
    request = http_request(COMPLETIONS, {"prompt": "a", "n": queue_size, "temperature": 1, "max_tokens": 1})
    with closing(Connection(url)) as connection:
        reply = await asyncio.wait_for(connection.exchange(request), PATIENCE_SECONDS)
    if reply.status != 200:
        report.failures.append(f"The idle server cannot admit {queue_size} sequences: {reply}")


def _judge_traffic(report: Report, plan: Plan, last: Vitals) -> None:
    counts = report.counts
    stress = {
        "sequences preempted": last.metrics["num_preemptions_total"],
        # Each block entered the prefix cache, which cannot hold more than this.
        "blocks evicted, at least": max(0, plan.block_count - CACHE_BLOCKS),
        "prompt tokens found in the cache": last.metrics["prefix_cache_hits_total"],
        "requests aborted": last.metrics["request_success_total abort"],
    }
    stages = ", ".join(f"{counts[f'left {stage}']:,} {stage}" for stage in STAGES)
    report.figures += [
        f"{counts['answered']:,} got the answer that they get alone "
        f"({counts['streamed']:,} streamed, {counts['read slowly']:,} read slowly)",
        f"{counts['refused']:,} bad ones got their 4xx",
        f"{counts['queue full']:,} times one met a full queue, and came back after Retry-After",
        f"{counts['left']:,} left ({stages}), {counts['reset']:,} of them with a reset",
        *(f"{count:,.0f} {name}" for name, count in stress.items()),
    ]
    report.failures += [f"The load proves too little: 0 {name}." for name, count in stress.items() if not count]
    if errors := last.metrics["request_success_total error"]:
        report.failures.append(f"{errors:.0f} sequences ended with an error.")


def _leftovers(first: Vitals, last: Vitals) -> list[str]:
    checks = {
        f"{last.sequence_count:.0f} sequences are still running or waiting.": last.sequence_count > 0,
        f"{last.cache_usage:.1%} of the cache is still held.": last.cache_usage > 0,
        f"Open sockets grew from {first.socket_count} to {last.socket_count}.": last.socket_count > first.socket_count,
    }
    return [message for message, is_left in checks.items() if is_left]


def _check_for_leaks(report: Report, history: list[Vitals], round_requests: float) -> None:
    """`history` has the idle server at the start and after each round."""
    # Caches, pools of threads and the allocator fill during the first two fifths.
    warm_history = history[-(-2 * (len(history) - 1) // 5) :]
    first, warm, last = history[0], warm_history[0], history[-1]
    report.failures += _leftovers(first, last)
    report.figures += [f"At the start: {first}", f"Warmed up:    {warm}", f"At the end:   {last}"]
    for name, before, after in (
        ("Threads", warm.thread_count, last.thread_count),
        ("Open files", warm.file_count, last.file_count),
        ("Child processes", warm.child_count, last.child_count),
    ):
        if after > before + _POOL_SLACK:
            report.failures.append(f"{name} grew from {before} to {after} after the warm-up.")
    allowed = _MOST_BYTES_A_REQUEST
    if round_requests * (len(history) - len(warm_history)) < _FULL_WARM_UP_REQUESTS:
        allowed += _COLD_HEAP_BYTES / (round_requests * (len(warm_history) - 1))
    for name, readings in (
        ("The server's", [vitals.resident_bytes for vitals in warm_history]),
        ("Its largest child's", [vitals.child_bytes for vitals in warm_history]),
    ):
        growth = slope(readings) / round_requests
        verdict = f"{name} memory grows by {growth:,.0f} bytes a request after the warm-up, of {allowed:,.0f} allowed."
        (report.failures if growth > allowed else report.figures).append(verdict)


def _judge_log(report: Report, log: list[str]) -> None:
    for number, line in enumerate(log):
        if "Traceback" in line or line.startswith(("octavo error", "octavo critical")):
            report.failures.append("The log has a fault:\n" + "".join(log[number : number + 60]))
            return
