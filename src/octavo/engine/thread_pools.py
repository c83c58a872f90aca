"""Threads for the work that would hold up the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar

T = TypeVar("T")
PoolName: TypeAlias = Literal["reading", "huge-reading", "slow", "long", "long-slow", "huge", "writing", "huge-writing"]

# Work waits only behind its own kind. Few threads, because each one that runs Python delays every other's turn
# at the GIL, and huge work takes several times its size in memory.
_THREAD_COUNTS: dict[PoolName, int] = {
    "reading": 2,
    "huge-reading": 1,
    # For preparing.
    "slow": 4,
    "long": 4,
    "long-slow": 4,
    "huge": 1,
    "writing": 2,
    "huge-writing": 1,
}


class Workers:
    """Threads start when first needed."""

    def __init__(self) -> None:
        self._pools = {
            pool_name: ThreadPoolExecutor(count, f"octavo-{pool_name}") for pool_name, count in _THREAD_COUNTS.items()
        }

    async def run(self, pool_name: PoolName, work: Callable[[], T]) -> T:
        return await hand_over(work, lambda call: asyncio.wrap_future(self._pools[pool_name].submit(call)))


async def hand_over(work: Callable[[], T], start: Callable[[Callable[[], T]], Awaitable[T]]) -> T:
    """Has `start` run `work` on a thread. Cancelling this drops work that has not begun."""
    # A pool keeps cancelled work in its queue until its turn comes, and must not keep the request with it.
    box = [work]

    def call() -> T:
        try:
            return box.pop()()
        except BaseException as error:
            # A future cannot carry StopIteration, and a panic in a Rust library is no Exception.
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise
            raise RuntimeError("The work on a request broke off.") from error

    try:
        return await start(call)
    finally:
        box.clear()
