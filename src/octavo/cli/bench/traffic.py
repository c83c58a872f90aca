"""Sends a benchmark's requests to a server, on a schedule."""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import random
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

import aiohttp

from octavo.cli.bench.reply import Reply
from octavo.cli.bench.serve_options import TargetOptions, TrafficOptions
from octavo.cli.terminal import printable
from octavo.errors import ConfigurationError

T = TypeVar("T")

_GREETING_SECONDS = 30
_POLL_SECONDS = 0.25
_ERROR_BYTES = 4096
_SPARE_FILES = 64
# Before Python 3.11, asyncio's TimeoutError is not the built-in one. A bad host name is a ValueError.
_NETWORK_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError)


def arrival_times(count: int, traffic: TrafficOptions) -> list[float]:
    """Seconds from the start. The gaps are gamma-distributed, and scaled so that a short run has the exact rate too."""
    gaps = [1.0] * (count - 1)
    if math.isfinite(traffic.burstiness):
        generator = random.Random(traffic.seed)
        gaps = [max(generator.gammavariate(traffic.burstiness, 1.0), 1e-300) for _ in gaps]
    total, seconds = sum(gaps), (count - 1) / traffic.request_rate
    return [0.0, *(elapsed / total * seconds for elapsed in itertools.accumulate(gaps))]


def first_model(target: TargetOptions) -> tuple[str, str]:
    """Its name for requests, and the name that it was loaded by."""
    return _run(_first_model(target))


def send_all(
    target: TargetOptions,
    bodies: Sequence[dict[str, Any]],
    arrivals: Sequence[float],
    concurrency: int | None,
    on_reply: Callable[[], object] = lambda: None,
) -> list[Reply]:
    """A reply's clock starts when its request is sent, and not while it waits for its turn here."""
    concurrency = min(concurrency or len(bodies), len(bodies))
    _allow_open_files(concurrency + _SPARE_FILES)
    encoded = [json.dumps(body).encode() for body in bodies]
    return _run(_send_all(target, encoded, arrivals, concurrency, on_reply))


async def _send_all(
    target: TargetOptions,
    bodies: Sequence[bytes],
    arrivals: Sequence[float],
    concurrency: int,
    on_reply: Callable[[], object],
) -> list[Reply]:
    turns, url = asyncio.Semaphore(concurrency), target.request_url
    async with _session(target, target.request_timeout_sec) as session:

        async def send_in_turn(body: bytes) -> Reply:
            async with turns:
                reply = await _send(session, url, body)
            on_reply()
            return reply

        start, tasks = perf_counter(), []
        for body, arrival in zip(bodies, arrivals, strict=True):
            if arrival and (wait := start + arrival - perf_counter()) > 0:
                await asyncio.sleep(wait)
            tasks.append(asyncio.create_task(send_in_turn(body)))
        return await asyncio.gather(*tasks)


async def _send(session: aiohttp.ClientSession, url: str, body: bytes) -> Reply:
    now = perf_counter()
    reply = Reply(now, now)
    try:
        async with session.post(url, data=body, allow_redirects=False) as response:
            if response.status == 200:
                async for data in response.content.iter_any():
                    reply.take(data, perf_counter())
                reply.close()
            else:
                reply.fail(await _describe_refusal(response))
    except _NETWORK_ERRORS as error:
        reply.fail(_describe_error(error))
    if reply.error:
        reply.end_time = perf_counter()
    return reply


async def _first_model(target: TargetOptions) -> tuple[str, str]:
    url, deadline = target.url("/v1/models"), perf_counter() + target.ready_check_timeout_sec
    async with _session(target, _GREETING_SECONDS) as session:
        while True:
            try:
                async with session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return _read_model(url, await response.read())
                    cause, may_be_starting = await _describe_refusal(response), response.status >= 500
            except ConfigurationError:
                raise
            except _NETWORK_ERRORS as error:
                cause, may_be_starting = _describe_error(error), True
            if not may_be_starting or perf_counter() >= deadline:
                raise ConfigurationError(
                    f"Cannot get {url}: {printable(cause)[:300].rstrip('.')}. Check the address and --api-key, or wait "
                    "for a server that is starting with --ready-check-timeout-sec."
                )
            await asyncio.sleep(_POLL_SECONDS)


def _read_model(url: str, listing: bytes) -> tuple[str, str]:
    try:
        entry = json.loads(listing)["data"][0]
        return str(entry["id"]), str(entry.get("root") or entry["id"])
    except (ValueError, LookupError, TypeError):
        raise ConfigurationError(f"{url} lists no model. Check the address, or give --model.") from None


def _session(target: TargetOptions, seconds: float) -> aiohttp.ClientSession:
    # A connection for each request: one that the server closes while it is idle would fail the next request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=seconds if math.isfinite(seconds) else None)
    # Compression would hold chunks back.
    headers = {"accept-encoding": "identity", **target.headers()}
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)


async def _describe_refusal(response: aiohttp.ClientResponse) -> str:
    return f"HTTP {response.status}: {(await response.content.read(_ERROR_BYTES)).decode(errors='replace')}"


def _describe_error(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "The request timed out."
    return f"{type(error).__name__}: {error}"


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(coroutine)
    import uvloop

    return uvloop.run(coroutine)


def _allow_open_files(count: int) -> None:
    """The usual limit of 256 or 1,024 would fail requests that the server never saw."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
