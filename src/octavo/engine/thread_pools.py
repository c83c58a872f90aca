"""Thread pools for the work that would block an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar

from octavo.multimodal.sources import ImageSource

T = TypeVar("T")
PoolName: TypeAlias = Literal["json", "large", "huge", "slow", "downloads", "adapters"]

# Work waits only behind work in the same pool. Pools that run Python are small, since their threads compete with
# the event loop for the GIL.
THREAD_COUNTS: dict[PoolName, int] = {
    # Parses large bodies and serialises large replies.
    "json": 4,
    # Renders and tokenises the prompts of large bodies.
    "large": 4,
    # Does both jobs for huge bodies and replies, one at a time, since each takes several times its size in memory.
    "huge": 1,
    # Prepares requests that are slow whatever their size: those with a grammar, a template, images or many prompts.
    "slow": 8,
    # Prepares requests that have images to download.
    "downloads": 64,
    # Looks up LoRA adapters, and loads those that are missing. A loaded adapter must not wait for image downloads.
    "adapters": 64,
}


class ThreadPools:
    """Threads start when they are first needed."""

    def __init__(self) -> None:
        self._pools = {name: ThreadPoolExecutor(count, f"octavo-{name}") for name, count in THREAD_COUNTS.items()}

    async def run(self, name: PoolName | None, work: Callable[[], T]) -> T:
        """With no name, this uses the event loop's default executor, which is kept for small, quick requests.

        Cancelling this drops work that has not begun.
        """
        # A pool keeps cancelled work in its queue until its turn comes, and must not keep the request alive with it.
        pending = [work]

        def call() -> T:
            try:
                return pending.pop()()
            except BaseException as error:
                # A future cannot carry StopIteration, and a panic in a Rust library is not an Exception.
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    raise
                raise RuntimeError("The work on a request was interrupted.") from error

        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[name] if name else None, call)
        finally:
            pending.clear()


def pool_for_images(images: Sequence[ImageSource]) -> PoolName | None:
    if not images:
        return None
    return "downloads" if any(image.is_remote for image in images) else "slow"
