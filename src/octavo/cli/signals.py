"""Ends the process when it is asked to, whatever its threads are doing."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

EXIT_INTERRUPTED, EXIT_TERMINATED = 130, 143
# Windows has no SIGTERM that another process can send. Its service wrappers send Ctrl-Break.
_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
# A wrapper such as `timeout` passes on a SIGTERM that the whole group has had already.
_ECHO_SECONDS = 0.5
_FLUSH_SECONDS = 1.0


@contextmanager
def handling_signals(on_signal: Callable[[bool], None]) -> Iterator[None]:
    """Calls `on_signal`, with whether it was Ctrl-C, on a thread of its own.

    Python's handlers run only on the main thread, which may be in native code for minutes as a model loads.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        last_heard = float("-inf")
        with reader:
            while number := reader.recv(1):
                is_interrupt = number[0] == signal.SIGINT
                if is_interrupt or (number[0] in _SIGNALS and time.monotonic() - last_heard > _ECHO_SECONDS):
                    last_heard = time.monotonic()
                    on_signal(is_interrupt)

    threading.Thread(target=listen, name="octavo-signals", daemon=True).start()
    earlier_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    earlier_handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_descriptor)
        writer.close()


def exit_now(status: int) -> NoReturn:
    """Python's own exit waits for every pool's threads, and can crash under one that is in native code."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()

    # Nobody may be reading the pipe.
    run_briefly(flush, _FLUSH_SECONDS)
    os._exit(status)


def run_briefly(job: Callable[[], object], seconds: float) -> None:
    """Waits no longer than this for it."""
    thread = threading.Thread(target=job, name="octavo-exit", daemon=True)
    thread.start()
    thread.join(seconds)
