"""Runs the output work of one step while the kernels of the next one run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Overlap:
    """The engine's thread keeps the kernels, so that no step waits for a hand-off. It lends its state to a helper
    thread from `start` to `finish`, and touches only the executor in between.
    """

    def __init__(self) -> None:
        self._work: Callable[[], None] | None = None
        self._is_started = False
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    @property
    def is_on_helper(self) -> bool:
        return threading.current_thread() is self._thread

    def defer(self, work: Callable[[], None]) -> None:
        self._work = work

    def start(self) -> None:
        """Called just before the kernels. Any earlier, and the helper would hold the GIL while they wait to begin."""
        if self._work is None:
            return
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="octavo-outputs", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # The process may have no more threads.
                self.finish()
                return
            self._thread = thread
        self._jobs.put(self._work)
        self._work, self._is_started = None, True

    def finish(self) -> None:
        """Wait for the work, or do it here if no kernels have run on this thread. Raises what it raised."""
        if self._is_started:
            self._is_started = False
            if (error := self._outcomes.get()) is not None:
                raise error
        elif self._work is not None:
            work, self._work = self._work, None
            work()

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join()

    def _serve(self) -> None:
        while (work := self._jobs.get()) is not None:
            try:
                work()
            except BaseException as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)
            # It holds a step's requests.
            del work
