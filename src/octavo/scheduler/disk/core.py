"""A replica's loop with a prefix cache on disk: it reads before a step, and saves after it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from octavo.scheduler.core import EngineCore
from octavo.scheduler.disk.restorer import Restorer
from octavo.scheduler.disk.saver import Saver
from octavo.scheduler.disk.storage import Storage
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.sequence import SequenceUpdate
from octavo.scheduler.step import Executor


class DiskCacheCore(EngineCore):
    def __init__(self, scheduler: Scheduler, executor: Executor, storage: Storage) -> None:
        assert executor.max_steps_in_flight == 1
        super().__init__(scheduler, executor)
        cache = scheduler.cache
        self._memory = storage.memory
        self._saver = saver = Saver(cache.entries, storage, cache.layout.block_size)
        self._restorer = Restorer(cache, storage, lambda: saver.is_clearing)
        # Blocks enter the prefix cache when they are scheduled. After a step that was interrupted, as by Ctrl-C, some
        # were never written, so nothing more is saved.
        self._unsettled_steps = 0
        cache.listen(saver.note)
        scheduler.add_start_condition(self._restorer.is_ready)

    def launch(self, on_done: Callable[[object], None]) -> None:
        if self.is_busy:
            return
        self._restorer.read_slice()
        self._unsettled_steps += 1
        super().launch(on_done)
        if not self.is_busy:
            self._unsettled_steps -= 1

    def complete(self) -> list[SequenceUpdate]:
        updates = super().complete()
        self._unsettled_steps -= 1
        self._save()
        return updates

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._saver.clear()

    def close(self) -> None:
        with ExitStack() as closers:
            for close in (super().close, self._memory.close, self._saver.close):
                closers.callback(close)
            self._save()

    def _save(self) -> None:
        if self._unsettled_steps:
            self._saver.discard_noted()
        else:
            self._saver.submit()
