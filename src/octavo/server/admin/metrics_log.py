"""Logs one line of throughput at intervals, for as long as there is traffic."""

from __future__ import annotations

import threading
import time
import weakref

from octavo.common.logs import logger
from octavo.engine.async_llm import AsyncLLM
from octavo.engine.observer import RequestRecord, StepRecord

INTERVAL_SECONDS = 10.0


class ThroughputLog:
    """An `EngineObserver`. A step starts its timer, and an interval without work ends it."""

    def __init__(self, engine: AsyncLLM, opening: str = "") -> None:
        self._opening = opening
        # The engine's thread holds its observers, and ends only once the engine has been collected.
        self._engine = weakref.ref(engine)
        self._lock = threading.Lock()
        self._interval_start: float | None = None
        self._prompt_tokens = self._generated_tokens = 0

    def step_ended(self, record: StepRecord) -> None:
        with self._lock:
            self._prompt_tokens += record.prompt_tokens - record.cached_prompt_tokens
            self._generated_tokens += record.generated_tokens
            if self._interval_start is None:
                self._start_interval()

    def request_ended(self, record: RequestRecord) -> None:
        """Steps have told all that the line needs."""

    def _start_interval(self) -> None:
        self._interval_start = time.monotonic()
        timer = threading.Timer(INTERVAL_SECONDS, self._end_interval, [self._interval_start])
        timer.name = "octavo-throughput-log"
        timer.daemon = True
        timer.start()

    def _end_interval(self, start: float) -> None:
        engine = self._engine()
        with self._lock:
            prompt_tokens, generated_tokens = self._prompt_tokens, self._generated_tokens
            self._prompt_tokens = self._generated_tokens = 0
            self._interval_start = None
            if engine is None or engine.is_stopped or not (prompt_tokens or generated_tokens):
                return
            self._start_interval()
        seconds = time.monotonic() - start
        stats = engine.stats()
        logger.info(
            "%sAvg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
            "Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, Prefix cache hit rate: %.1f%%",
            self._opening,
            prompt_tokens / seconds,
            generated_tokens / seconds,
            stats.running_count,
            stats.waiting_count,
            100 * stats.cache_usage,
            100 * stats.prefix_hit_count / max(1, stats.prefix_query_count),
        )
