"""Runs a client's program, a grammar or a template, in a process of its own with little time, memory and stack.

A thread can be neither stopped nor given a limit, and an overflow of its stack would end the whole server.
"""

from __future__ import annotations

import importlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

CPU_SECONDS = 10
MEMORY_MIB = 512
# The wall clock is for a busy machine, and for systems that cannot limit processor time.
_WALL_CLOCK_FACTOR = 4
_START_SECONDS = 120
_PROCESSES_AT_ONCE = 4
# A process that has worked longer is not used again, because it keeps the memory that it took.
_LIGHT_SECONDS = 0.25
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from octavo.common.limited_subprocess import serve; serve()"


class TooCostlyError(Exception):
    """The job ended its process."""

    def __init__(self) -> None:
        super().__init__(f"it needs more than {CPU_SECONDS} s or {MEMORY_MIB} MiB, or is nested too deeply")


class LimitedSubprocesses:
    """Safe to use from any thread. A process starts when one is first needed, and ends with this object."""

    def __init__(self, start: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        """Each process calls `start(*arguments)`, from a module that imports little, for the function to run."""
        self._start_message = [start.__module__, start.__qualname__, arguments]
        self._slots = threading.Semaphore(_PROCESSES_AT_ONCE)
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _end_all, self._idle)
        _instances.add(self)

    def run(self, *arguments: Any) -> Any:
        """The arguments and the result are JSON data. Raises `TooCostlyError`."""
        with self._slots:
            process = self._take_process()
            is_reusable = False
            try:
                reply = _ask(process, [CPU_SECONDS, arguments], CPU_SECONDS * _WALL_CLOCK_FACTOR)
                if reply is None:
                    raise TooCostlyError
                result, seconds = reply
                is_reusable = seconds < _LIGHT_SECONDS
                return result
            finally:
                if is_reusable:
                    self._idle.append(process)
                else:
                    _end(process)

    def _take_process(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            # One that was killed while idle may not have ended yet, and its silence would be blamed on the job.
            while _ask(process := self._idle.pop(), None, _START_SECONDS) is None:
                _end(process)
            return process
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A last message could quote the client's text.
            stderr=subprocess.DEVNULL,
        )
        if _ask(process, self._start_message, _START_SECONDS) is None:
            _end(process)
            raise RuntimeError(
                f"{sys.executable} could not start {self._start_message[0]}: status {process.returncode}."
            )
        return process


_instances: weakref.WeakSet[LimitedSubprocesses] = weakref.WeakSet()


def _leave_processes_to_parent() -> None:
    """A fork that shared their pipes would swap replies with its parent."""
    for jobs in _instances:
        # They are not the fork's children, so this only closes its ends of the pipes.
        _end_all(jobs._idle)
        jobs._idle.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_processes_to_parent)


def _ask(process: subprocess.Popen[bytes], message: object, timeout: float) -> Any:
    """The reply, or None if the process has ended."""
    assert process.stdin is not None and process.stdout is not None
    alarm = threading.Timer(timeout, process.kill)
    alarm.daemon = True
    alarm.start()
    try:
        process.stdin.write(_as_line(message))
        process.stdin.flush()
        line = process.stdout.readline()
    except OSError:
        return None
    finally:
        alarm.cancel()
    return _from_line(line) if line.endswith(b"\n") else None


def _as_line(message: object) -> bytes:
    return json.dumps(message, ensure_ascii=False).encode(errors="surrogatepass") + b"\n"


def _from_line(line: bytes) -> Any:
    return json.loads(line.decode(errors="surrogatepass"))


def _end(process: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes, and waits.
    with suppress(OSError), process:
        process.kill()


def _end_all(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        _end(process)


def serve() -> None:
    """The other process. It ends when its input does, or on a job's exception."""
    # These reach every process of a terminal or a service, and the parent decides what they mean.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    module, name, arguments = _from_line(sys.stdin.buffer.readline())
    job = getattr(importlib.import_module(module), name)(*arguments)
    lines: SimpleQueue[bytes] = SimpleQueue()

    def work() -> None:
        try:
            _answer_all(job, lines)
        finally:
            os._exit(1)

    threading.stack_size(_usual_stack_bytes() * 3 // 4)
    threading.Thread(target=work, daemon=True).start()
    # Read here and not between jobs, so that none outlives the parent.
    for line in sys.stdin.buffer:
        lines.put(line)
    os._exit(0)


def _usual_stack_bytes() -> int:
    """What a thread of the parent has at least. A job gets less, so that what survives here survives there."""
    if sys.platform == "linux" and "CS_GNU_LIBC_VERSION" in os.confstr_names:
        import resource

        if (size := resource.getrlimit(resource.RLIMIT_STACK)[0]) != resource.RLIM_INFINITY:
            return min(size, 8 << 20)
    return (8 if sys.platform == "darwin" else 2) << 20


def _answer_all(job: Callable[..., Any], lines: SimpleQueue[bytes]) -> None:
    def reply(message: object) -> None:
        sys.stdout.buffer.write(_as_line(message))
        sys.stdout.buffer.flush()

    reply("ready")
    while True:
        if (message := _from_line(lines.get())) is None:
            reply("ready")
            continue
        seconds, arguments = message
        started = time.process_time()
        _limit_process(math.ceil(started + seconds))
        result = job(*arguments)
        reply([result, time.process_time() - started])


def _limit_process(cpu_seconds: int) -> None:
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_DATA: MEMORY_MIB << 20}
        for kind, limit in limits.items():
            # The system's own limit may be lower, and macOS has none on memory.
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
