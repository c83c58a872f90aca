"""Keeps the work on images off the event loop, and off the threads that tokenise other requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from octavo.multimodal.sources import ImageSource

T = TypeVar("T")


class PreparingThreads:
    """Text, images at hand and images to fetch each have their own threads, which start when first needed."""

    def __init__(self) -> None:
        self._decoding = ThreadPoolExecutor(8, "octavo-images")
        self._fetching = ThreadPoolExecutor(64, "octavo-fetch")

    async def run(self, work: Callable[[], T], images: Sequence[ImageSource]) -> T:
        if not images:
            return await asyncio.to_thread(work)
        pool = self._fetching if any(image.is_remote for image in images) else self._decoding
        return await asyncio.get_running_loop().run_in_executor(pool, work)
