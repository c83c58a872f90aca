"""Loads models when requests need them, and unloads them for memory or after a time."""

from __future__ import annotations

import asyncio
import gc
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from octavo.common.logs import log_fault, logger
from octavo.config.machine import release_free_memory
from octavo.errors import EngineDeadError, GenerationError, OctavoError
from octavo.server.models.entry import ModelEntry
from octavo.server.serving.served_model import ServedModel

# Longer than a shutdown may wait for the prefix cache's disk.
_UNLOADING_SECONDS = 30


class ModelManager:
    """Only the event loop uses it, but for `preload` and `close`. One model loads or unloads at a time."""

    def __init__(self, memory_bytes: float = math.inf, idle_seconds: float | None = None) -> None:
        """`memory_bytes` is for all models together."""
        self._memory_bytes = memory_bytes
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        # Those that are loaded, changing or wanted.
        self._entries: dict[ModelEntry, None] = {}
        self._loading: ModelEntry | None = None
        self._unloading: ModelEntry | None = None
        self._unloading_since = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._thread = ThreadPoolExecutor(1, "octavo-loader")
        # Called once an entry's model has come or gone.
        self.observers: list[Callable[[ModelEntry], None]] = []

    def loaded(self) -> list[ModelEntry]:
        return [entry for entry in list(self._entries) if entry.model is not None]

    def preload(self, entry: ModelEntry) -> None:
        """Before the server starts, so that a failure stops it."""
        assert entry.load is not None
        self._entries[entry] = None
        entry.idle_seconds = self._idle_seconds
        self._install(entry, entry.load())

    async def acquire(self, entry: ModelEntry) -> ServedModel:
        """The model stays loaded until `release`. Raises `GenerationError` if it fails to load."""
        if entry.load is None:
            assert entry.model is not None
            return entry.model
        if entry not in self._entries:
            self._entries[entry] = None
            entry.idle_seconds = self._idle_seconds
        admitted: asyncio.Future[ServedModel] = asyncio.get_running_loop().create_future()
        entry.waiting[admitted] = time.monotonic()
        self.update()
        try:
            return await admitted
        except asyncio.CancelledError:
            if entry.waiting.pop(admitted, None) is not None:
                self.update()
            elif not admitted.cancelled() and admitted.exception() is None:
                self.release(entry)
            raise

    def release(self, entry: ModelEntry) -> None:
        if entry.model is not None:
            entry.model.engine.release_when_idle()
        if entry.load is not None:
            entry.request_count -= 1
            entry.used_at = time.monotonic()
            self.update()

    def keep_for(self, entry: ModelEntry, seconds: float) -> None:
        """Replaces the idle timeout of a model that was loaded on demand, until it is unloaded."""
        if entry in self._entries:
            entry.idle_seconds = seconds
            self.update()

    def check_health(self) -> None:
        """A model that cannot unload keeps every other from loading."""
        if (entry := self._unloading) is not None:
            seconds = entry.arguments.max_stall_seconds or _UNLOADING_SECONDS
            if time.monotonic() > self._unloading_since + seconds:
                raise EngineDeadError(f"A model has not unloaded within {seconds:g} s: its step hangs. Start again.")

    def close(self) -> None:
        """Once the event loop has ended. The engines begin to shut down together."""
        engines = [entry.model.engine for entry in self.loaded() if entry.model is not None]
        for engine in engines:
            engine.fail_requests("The server is shutting down.")
        for engine in engines:
            engine.shutdown()
        self._thread.shutdown()

    def update(self) -> None:
        """Acts on the present state. Every change of it ends with a call."""
        now, loaded = time.monotonic(), self.loaded()
        leaving = [entry for entry in loaded if _is_spent(entry, now)]
        held = [*loaded, *filter(None, (self._loading, self._unloading))]
        free = self._memory_bytes - sum(entry.memory_bytes for entry in held)
        soon_free = free + sum(entry.memory_bytes for entry in [*leaving, *filter(None, [self._unloading])])
        wanted = [entry for entry in self._entries if entry.waiting and not entry.model and entry is not self._loading]
        wanted.sort(key=lambda entry: next(iter(entry.waiting.values())))
        ready = None
        if wanted:
            first, *later = wanted
            victims = _choose_victims([entry for entry in loaded if entry not in leaving], first, soon_free)
            leaving += victims
            # A later model may load first if that takes nothing from the one that has waited longest.
            unclaimed = min(free, soon_free + sum(entry.memory_bytes for entry in victims) - first.memory_bytes)
            passing = (entry for entry in later if entry.memory_bytes <= unclaimed)
            ready = first if first.memory_bytes <= free else next(passing, None)
        for entry in loaded:
            entry.is_draining = entry in leaving
            if not entry.is_draining:
                _admit(entry)
        if self._loading is None and self._unloading is None:
            if idle := next((entry for entry in leaving if not entry.request_count), None):
                self._start_unloading(idle)
            elif ready is not None:
                self._start_loading(ready)
        self._forget_unused()
        self._set_timer(now)

    def _start_loading(self, entry: ModelEntry) -> None:
        assert entry.load is not None
        self._loading = entry
        logger.info("loading %s", entry.names[0])
        loading = asyncio.get_running_loop().run_in_executor(self._thread, _try_loading, entry.load, entry.names[0])
        loading.add_done_callback(partial(self._end_loading, entry))

    def _end_loading(self, entry: ModelEntry, loading: asyncio.Future[ServedModel | str]) -> None:
        self._loading = None
        if isinstance(outcome := loading.result(), str):
            for admitted in _take_waiting(entry):
                admitted.set_exception(GenerationError(outcome))
        else:
            self._install(entry, outcome)
            # Before another model can claim its memory.
            _admit(entry)
        self.update()

    def _install(self, entry: ModelEntry, model: ServedModel) -> None:
        model.adapters = entry.adapters
        entry.model, entry.used_at, entry.is_draining = model, time.monotonic(), False
        for observer in self.observers:
            observer(entry)

    def _start_unloading(self, entry: ModelEntry) -> None:
        assert entry.model is not None
        logger.info("unloading %s", entry.names[0])
        models, entry.model, self._unloading = [entry.model], None, entry
        entry.idle_seconds, self._unloading_since = self._idle_seconds, time.monotonic()
        for observer in self.observers:
            observer(entry)
        unloading = asyncio.get_running_loop().run_in_executor(self._thread, _unload, models)
        unloading.add_done_callback(self._end_unloading)

    def _end_unloading(self, _: object) -> None:
        self._unloading = None
        self.update()

    def _forget_unused(self) -> None:
        for entry in list(self._entries):
            if not (entry.model or entry.waiting or entry in (self._loading, self._unloading)):
                del self._entries[entry]

    def _set_timer(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        idle = [entry for entry in self.loaded() if not (entry.request_count or entry.is_draining)]
        seconds = min((entry.used_at + entry.idle_seconds - now for entry in idle), default=math.inf)
        self._timer = None if seconds == math.inf else asyncio.get_running_loop().call_later(seconds, self.update)


def _is_spent(entry: ModelEntry, now: float) -> bool:
    if entry.is_withdrawn or (entry.model is not None and entry.model.engine.is_stopped):
        return True
    return not (entry.request_count or entry.waiting) and now >= entry.used_at + entry.idle_seconds


def _choose_victims(loaded: list[ModelEntry], wanted: ModelEntry, free: float) -> list[ModelEntry]:
    """Idle models go first, by their last use. One that drains stays chosen, or steady traffic would keep them all."""
    victims = []
    for entry in sorted(loaded, key=lambda entry: (entry.request_count > 0, not entry.is_draining, entry.used_at)):
        if free < wanted.memory_bytes:
            victims.append(entry)
            free += entry.memory_bytes
    if free < wanted.memory_bytes:
        # A model that is still loading holds the rest.
        return []
    # A large one may have made the small ones before it needless.
    for entry in victims[::-1]:
        if free - entry.memory_bytes >= wanted.memory_bytes:
            victims.remove(entry)
            free -= entry.memory_bytes
    return victims


def _take_waiting(entry: ModelEntry) -> list[asyncio.Future[ServedModel]]:
    waiting, entry.waiting = entry.waiting, {}
    return [admitted for admitted in waiting if not admitted.cancelled()]


def _admit(entry: ModelEntry) -> None:
    assert entry.model is not None
    for admitted in _take_waiting(entry):
        entry.request_count += 1
        admitted.set_result(entry.model)


def _try_loading(load: Callable[[], ServedModel], name: str) -> ServedModel | str:
    """A failure comes back as text, since its traceback would hold the weights that were read."""
    try:
        return load()
    except Exception as error:
        if not isinstance(error, OctavoError):
            log_fault(error)
        message = f"Loading the model {name} failed: {error}"
    logger.error("%s", message)
    _free_memory()
    return message


def _unload(models: list[ServedModel]) -> None:
    """Takes the model out of the list, so that the caller's arguments hold it no longer."""
    models.pop().engine.shutdown()
    _free_memory()


def _free_memory() -> None:
    gc.collect()
    release_free_memory()
