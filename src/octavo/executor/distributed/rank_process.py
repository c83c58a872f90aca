"""The driver's end of one rank's process: its start, its pipes and its death."""

from __future__ import annotations

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from octavo.errors import ConfigurationError, EngineDeadError
from octavo.executor.distributed.cluster import RankAssignment, RankError
from octavo.executor.distributed.pipes import GREETING, PROGRESS, read_message, write_message

_PATH_VARIABLE = "OCTAVO_RANK_PATH"
# Not `-m`, which would let files in the working folder shadow modules. A rank finds them where the driver does.
_START = (
    f"import os, sys; sys.path[:] = os.environ.pop({_PATH_VARIABLE!r}).split(os.pathsep); "
    "from octavo.executor.distributed.rank_main import main; main(*sys.argv[1:])"
)
_KEPT_LINES, _KEPT_LINE_LENGTH, _LONGEST_LINE = 12, 300, 1 << 16
_LAST_LINES_SECONDS = 0.3
# A death breaks the peers' collectives. Their errors wait this long, so that the cause is reported first.
_CAUSE_SECONDS = 0.5


class RankProcess:
    """Has a thread for each pipe, since Windows cannot wait on several, and one that waits for the process."""

    def __init__(
        self, number: int, assignment: RankAssignment, module: str, folder: str, on_exit: Callable[[RankProcess], None]
    ) -> None:
        self.number, self.assignment = number, assignment
        self.progress = self.collective_count = 0
        self.has_exited = threading.Event()
        # Keeps the next two in one order. Re-entrant, because a finaliser may close the cluster at any point.
        self._lock = threading.RLock()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._pending: deque[Future[Any]] = deque()
        self._refusal: str | None = None
        self._is_refusing = threading.Event()
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._outbox.put(pickle.dumps((module, assignment.cores)))
        started: Future[None] = Future()
        self._start_thread(self._supervise, folder, started, on_exit)
        try:
            started.result()
        except OSError as error:
            raise ConfigurationError(f"Rank {number} could not be started with {sys.executable!r}: {error}") from error
        except BaseException:
            # Ctrl-C. Whichever thread comes second ends the process.
            if not started.cancel() and started.exception() is None:
                self.kill()
            raise

    @property
    def name(self) -> str:
        return f"Rank {self.number} (process {self._process.pid} on {socket.gethostname()})"

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        # A call that has been sent cannot be cancelled.
        reply.set_running_or_notify_cancel()
        try:
            message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply.set_exception(RankError(f"The arguments of {method} cannot be sent to rank {self.number}: {error}"))
            return reply
        with self._lock:
            self._pending.append(reply)
            if self._refusal is None:
                self._outbox.put(message)
        if self._refusal is not None:
            self.fail_pending()
        return reply

    def refuse_calls(self, reason: str) -> None:
        """The first reason is kept."""
        with self._lock:
            self._refusal = self._refusal or reason
        self._is_refusing.set()

    def fail_pending(self) -> None:
        while True:
            try:
                reply = self._pending.popleft()
            except IndexError:
                return
            reply.set_exception(EngineDeadError(self._refusal))

    def kill(self) -> None:
        """A rank holds nothing that needs cleaning up, and may be stuck in a collective."""
        with suppress(OSError):
            self._process.kill()

    def describe_death(self) -> str:
        self._relay.join(_LAST_LINES_SECONDS)
        message = f"{self.name} {_describe_exit(self._process.returncode)}."
        lines = "".join(f"\n  {line}" for line in self._last_lines.copy())
        return f"{message} Its last output:{lines}" if lines else message

    def _start_thread(self, target: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=target, args=arguments, name=f"octavo-rank-{self.number}", daemon=True)
        thread.start()
        return thread

    def _supervise(self, folder: str, started: Future[None], on_exit: Callable[[RankProcess], None]) -> None:
        """Starts the process too: to Linux its parent is a thread, and the caller's may end long before the engine."""
        try:
            self._process = process = _start_process(self.number, folder)
        except Exception as error:
            started.set_exception(error)
            return
        self._start_thread(self._write_calls, process.stdin)
        self._start_thread(self._read_replies, process.stdout)
        self._relay = self._start_thread(self._relay_output, process.stderr)
        try:
            started.set_result(None)
        except InvalidStateError:
            self.kill()
        process.wait()
        if sys.platform != "win32":
            # This kills any processes that the rank had started.
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        self._outbox.put(None)
        self.has_exited.set()
        on_exit(self)

    def _write_calls(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while (message := self._outbox.get()) is not None:
                write_message(pipe, message)

    def _read_replies(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._show(line.removesuffix(GREETING).decode(errors="replace"))
                if line.endswith(GREETING):
                    break
            while (message := read_message(pipe)) is not None:
                self.progress += 1
                if message.startswith(PROGRESS):
                    self.collective_count = int(message.removeprefix(PROGRESS))
                else:
                    self._deliver(message)

    def _deliver(self, message: bytes) -> None:
        try:
            result, error = pickle.loads(message)
        except Exception as cause:
            result, error = None, RankError(f"The reply of rank {self.number} cannot be read: {cause}")
        if isinstance(error, RankError):
            self._is_refusing.wait(_CAUSE_SECONDS)
        with self._lock:
            if self._refusal is not None:
                return
            reply = self._pending.popleft()
        if error is None:
            reply.set_result(result)
        else:
            reply.set_exception(error)

    def _relay_output(self, pipe: IO[bytes]) -> None:
        with io.TextIOWrapper(pipe, encoding="utf-8", errors="replace") as text:
            while line := text.readline(_LONGEST_LINE):
                self._show(line)

    def _show(self, line: str) -> None:
        if line := line.rstrip():
            self._last_lines.append(line[:_KEPT_LINE_LENGTH])
            # The pipe must be drained even if there is nowhere to write, or the rank would block.
            with suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(f"[rank {self.number}] {line}\n")
                sys.stderr.flush()


def _start_process(number: int, folder: str) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _START, str(number), str(os.getpid()), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, _PATH_VARIABLE: path, "PYTHONIOENCODING": "utf-8:backslashreplace"},
        # On Windows, this keeps Ctrl-C and Ctrl-Break away.
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        # Windows reports a crash as a status such as 0xc0000005.
        return f"ended with exit code {code if code < 256 else hex(code)}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL, which most often means that the machine ran out of memory"
    return f"was killed by {name}"
