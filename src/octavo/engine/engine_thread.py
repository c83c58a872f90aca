"""Runs the engine on a thread of its own, for callers on any thread or event loop."""

from __future__ import annotations

import asyncio
import atexit
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from octavo.common.logs import logger
from octavo.engine.input_processor import Request
from octavo.engine.output_queue import OutputQueue
from octavo.engine.sync_engine import SyncEngine
from octavo.engine.time_slices import TimeSlices
from octavo.engine.watchdog import Watchdog
from octavo.errors import EngineDeadError
from octavo.outputs import RequestOutput
from octavo.scheduler.scheduler import SchedulerStats

_CLOSED = "The engine has been closed. Start a new one to go on."
_STOPPED = "The engine has stopped, and must be started again"
# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_WAIT_SECONDS = 0.2
# The garbage collector may run on a thread that the engine is waiting for, so it must not wait for ever.
_COLLECTOR_WAIT_SECONDS = 2.0
# After this long without work, scratch memory is released. Requests that come more often never have to map it again.
_IDLE_SECONDS = 5.0


class EngineThread:
    """Callers queue commands, which the thread runs between steps or while it waits for one. It sleeps when idle."""

    def __init__(self, engine: SyncEngine) -> None:
        self._engine = engine
        # `put` is safe even in a finaliser, which is where an abandoned stream is aborted.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # Guards the next two, so that no output queue can be opened after the last ones were failed.
        self._lock = threading.Lock()
        self._stop_message: str | None = None
        self._open_output_queues: weakref.WeakSet[OutputQueue] = weakref.WeakSet()
        # Gets the cause if the engine stops without having been closed. Running, so that no waiter can cancel it.
        self.failure: Future[str] = Future()
        self.failure.set_running_or_notify_cancel()
        # Only the engine's thread touches these.
        self._output_queue_of: dict[str, OutputQueue] = {}
        self._to_wake: set[OutputQueue] = set()
        self._is_closing = False
        self._slices: TimeSlices | None = None
        # A daemon, because Python waits for other threads before it runs the exit hook that ends this one.
        self._thread = threading.Thread(target=self._run, name="octavo-engine", daemon=True)
        self._watchdog = Watchdog(engine.progress, engine.max_stall_seconds)
        engine.watch(partial(_report_death, self._commands))
        _threads.add(self)
        self._thread.start()

    def close_with(self, owner: object) -> None:
        """Close when `owner` is collected."""
        weakref.finalize(owner, self.close, _COLLECTOR_WAIT_SECONDS).atexit = False

    def share_cores(self, slices: TimeSlices) -> None:
        """From now on, steps wait for this engine's turn."""
        self._slices = slices

    def stream(self, requests: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        """Run requests together and yield their outputs. Leaving early aborts them."""
        has_output = threading.Event()
        output_queue = OutputQueue(requests, has_output.set)
        try:
            self._open(output_queue)
            while output_queue.unfinished_count:
                has_output.clear()
                outputs = output_queue.take()
                if not outputs:
                    has_output.wait(_WAIT_SECONDS)
                yield from outputs
        finally:
            self._abandon(output_queue)

    async def stream_async(self, requests: Sequence[Request]) -> AsyncGenerator[RequestOutput, None]:
        """Like `stream`, on the running event loop."""
        has_output = asyncio.Event()
        output_queue = OutputQueue(requests, has_output.set, asyncio.get_running_loop())
        try:
            self._open(output_queue)
            while output_queue.unfinished_count:
                has_output.clear()
                outputs = output_queue.take()
                if not outputs:
                    await has_output.wait()
                for output in outputs:
                    yield output
        finally:
            self._abandon(output_queue)

    def abort(self, request_ids: Iterable[str]) -> None:
        """End requests. Their readers get a last output with the finish reason "abort"."""
        self._send(partial(self._abort, list(request_ids)))

    def reset_prefix_cache(self) -> None:
        """Takes effect before any request that is submitted later."""
        self.check_health()
        self._send(self._engine.reset_prefix_cache)

    def stats(self) -> SchedulerStats:
        return self._engine.stats()

    @property
    def is_stopped(self) -> bool:
        return self._stop_message is not None

    def check_health(self) -> None:
        # A thread that ends sets the message first, so look at the thread first.
        is_alive = self._thread.is_alive()
        if self._stop_message is not None:
            raise EngineDeadError(self._stop_message)
        if not is_alive:
            raise EngineDeadError("The engine does not survive a fork. Start one in this process.")

    def check_progress(self) -> None:
        """Raises `EngineDeadError` for as long as the engine hangs."""
        self._engine.ping()
        self._watchdog.check()

    def release_when_idle(self) -> None:
        """Restarts the idle timer, after work that took memory and may not have reached the engine."""
        self._commands.put(lambda: None)

    def close(self, timeout: float | None = None) -> None:
        """Stop after the current step. Readers of unfinished requests get `EngineDeadError`."""
        self._send(self._begin_closing)
        # A finaliser may call this on either of the engine's own threads.
        if threading.current_thread() is not self._thread and not self._engine.is_on_helper:
            self._thread.join(timeout)

    def fail_requests(self, message: str) -> None:
        """Begin to close. Readers get `EngineDeadError` at once, however long the current step takes."""
        with self._lock:
            self._stop_message = self._stop_message or message
            output_queues = list(self._open_output_queues)
        self._send(self._begin_closing)
        for output_queue in output_queues:
            output_queue.fail(EngineDeadError(message))
            if output_queue.loop is None:
                output_queue.wake()
            else:
                # The loop may have been closed.
                with suppress(RuntimeError):
                    output_queue.loop.call_soon_threadsafe(output_queue.wake)

    def _send(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        # An idle replica or stage can start on a request while the others' steps are still in flight.
        self._engine.interrupt()

    def _open(self, output_queue: OutputQueue) -> None:
        with self._lock:
            self.check_health()
            self._open_output_queues.add(output_queue)
        self._send(partial(self._add, output_queue))

    def _abandon(self, output_queue: OutputQueue) -> None:
        if output_queue.unfinished_count and self._stop_message is None:
            self._send(partial(self._drop, output_queue))

    # All that follows runs on the engine's thread, or on the one that makes outputs while that one is in a step.

    def _run(self) -> None:
        message = _CLOSED
        try:
            while not self._is_closing:
                self._iterate()
        except EngineDeadError as error:
            message = f"{_STOPPED}: {error}"
            logger.error("%s", message)
        except BaseException as error:
            logger.exception("The engine has stopped.")
            message = f"{_STOPPED}: {type(error).__name__}: {error}"
        self._give_up_cores()
        with self._lock:
            self._stop_message = stop_message = self._stop_message or message
            self._to_wake.update(self._open_output_queues)
        for output_queue in self._to_wake:
            output_queue.fail(EngineDeadError(stop_message))
        self._wake_readers()
        if message != _CLOSED:
            self.failure.set_result(message)
        self._output_queue_of.clear()
        self._watchdog.close()
        self._engine.close()

    def _iterate(self) -> None:
        if not self._engine.has_work:
            self._give_up_cores()
            self._wait_for_command()()
        self._watchdog.count_iteration()
        # Only the commands that are queued now, so that a flood of commands cannot hold up the steps.
        if count := self._commands.qsize():
            self._engine.flush(self._deliver_all)
            for _ in range(count):
                self._commands.get()()
        # An abort or a refusal must not wait for a slow step.
        self._wake_readers()
        if self._engine.has_work and not self._is_closing:
            if self._slices is not None:
                with self._watchdog.idle():
                    self._slices.wait_for_turn(self)
            self._engine.advance(self._deliver_all)

    def _give_up_cores(self) -> None:
        if self._slices is not None:
            self._slices.give_up(self)

    def _wait_for_command(self) -> Callable[[], None]:
        with self._watchdog.idle():
            with suppress(Empty):
                return self._commands.get(timeout=_IDLE_SECONDS)
            self._engine.release_scratch()
            return self._commands.get()

    def _begin_closing(self) -> None:
        self._is_closing = True

    def _add(self, output_queue: OutputQueue) -> None:
        try:
            for index, request in enumerate(output_queue.requests):
                self._engine.add_request(request, index)
                self._output_queue_of[request.request_id] = output_queue
        except Exception as error:
            self._drop(output_queue)
            output_queue.fail(error)
            self._to_wake.add(output_queue)

    def _drop(self, output_queue: OutputQueue) -> None:
        for request in output_queue.requests:
            # The id may belong to another caller by now.
            if self._output_queue_of.get(request.request_id) is output_queue:
                del self._output_queue_of[request.request_id]
                self._engine.abort_request(request.request_id)

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            output = self._engine.abort_request(request_id)
            if output is not None:
                self._deliver(output)

    def _deliver_all(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            self._deliver(output)
        self._wake_readers()

    def _deliver(self, output: RequestOutput) -> None:
        output_queue = self._output_queue_of[output.request_id]
        if output.finished:
            del self._output_queue_of[output.request_id]
        output_queue.put(output)
        self._to_wake.add(output_queue)

    def _wake_readers(self) -> None:
        if not self._to_wake:
            return
        by_loop: dict[asyncio.AbstractEventLoop, list[OutputQueue]] = {}
        for output_queue in self._to_wake:
            if output_queue.loop is None:
                output_queue.wake()
            else:
                by_loop.setdefault(output_queue.loop, []).append(output_queue)
        self._to_wake.clear()
        for loop, output_queues in by_loop.items():
            try:
                loop.call_soon_threadsafe(_wake_all, output_queues)
            except RuntimeError:
                # The loop has been closed under its readers.
                for output_queue in output_queues:
                    self._abandon(output_queue)


def _report_death(commands: SimpleQueue[Callable[[], None]], message: str) -> None:
    """Stops the engine's thread if it is idle. If it is waiting for a step, that step raises the error."""

    def die() -> None:
        raise EngineDeadError(message)

    commands.put(die)


def _wake_all(output_queues: list[OutputQueue]) -> None:
    for output_queue in output_queues:
        output_queue.wake()


_threads: weakref.WeakSet[EngineThread] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is still in native code when the interpreter is torn down would crash it.
    for thread in list(_threads):
        thread.close()
