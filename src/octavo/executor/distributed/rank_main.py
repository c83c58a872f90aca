"""A rank's process under `mp`. It answers the driver's calls, and ends with the driver."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import os
import pickle
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn

import psutil

from octavo.executor.distributed.cluster import portable_error
from octavo.executor.distributed.cores import bind_to
from octavo.executor.distributed.pipes import GREETING, PROGRESS, read_message, write_message

_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def main(number: str, driver_id: str, folder: str) -> NoReturn:
    try:
        _ignore_the_terminal()
        _follow_driver(int(driver_id), folder)
        calls, replies = _take_pipes()
        faulthandler.enable(all_threads=False)
        with suppress(BrokenPipeError):
            _serve(int(number), calls, replies)
        _leave(folder)
    except BaseException:
        traceback.print_exc()
    finally:
        # Python's own exit would wait for threads and collectives that may never end.
        os._exit(1)


def _serve(number: int, calls: IO[bytes], replies: IO[bytes]) -> None:
    replies.write(GREETING)
    replies.flush()
    if (message := read_message(calls)) is None:
        return
    module, cores = pickle.loads(message)
    bind_to(cores)
    rank = importlib.import_module(module).Rank()
    is_busy, writing = threading.Event(), threading.Lock()

    def send(message: bytes) -> None:
        with writing:
            write_message(replies, message)

    threading.Thread(target=_report_progress, args=(rank, is_busy, send), name="octavo-progress", daemon=True).start()
    while (message := read_message(calls)) is not None:
        is_busy.set()
        send(_answer(rank, number, message))
        is_busy.clear()


def _report_progress(rank: Any, is_busy: threading.Event, send: Callable[[bytes], None]) -> None:
    reported = (0, 0)
    with suppress(BrokenPipeError):
        while is_busy.wait():
            time.sleep(_POLL_SECONDS)
            if (counts := (rank.progress, rank.collective_count)) != reported:
                reported = counts
                send(b"%s%d" % (PROGRESS, counts[1]))


def _answer(rank: object, number: int, message: bytes) -> bytes:
    try:
        method, arguments = pickle.loads(message)
        return pickle.dumps((getattr(rank, method)(*arguments), None), pickle.HIGHEST_PROTOCOL)
    # A panic in a Rust library is no `Exception`.
    except BaseException as error:
        return pickle.dumps((None, portable_error(error, number)))


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Moves the messages off the standard streams, so that no print and no child process can touch them."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return calls, replies


def _ignore_the_terminal() -> None:
    """The driver handles signals. A rank has its own process group, so that its compilers are killed with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # systemd sends it to every process of a service, whose running requests still need this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform != "win32":
        os.setpgid(0, 0)


def _follow_driver(driver_id: int, folder: str) -> None:
    """The end of the pipe is not enough: a busy rank does not read it, and a fork of the driver holds it open."""
    parent_id = os.getppid()

    def watch() -> None:
        if sys.platform == "win32":
            with suppress(psutil.NoSuchProcess):
                psutil.Process(driver_id).wait()
        else:
            _sleep_until_exit(parent_id)
            while os.getppid() == parent_id:
                time.sleep(_POLL_SECONDS)
        _leave(folder)

    threading.Thread(target=watch, name="octavo-driver-watch", daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run while a call hangs with the GIL, so the kernel signals the parent's death too. The
        # handler is C's `alarm`, which takes the signal's number as seconds: the thread gets 3 to remove the folder.
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGALRM, signal.SIGQUIT))
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGQUIT))


def _sleep_until_exit(parent_id: int) -> None:
    """Blocks until the parent exits, where the kernel supports that, so that an idle rank need not poll."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            handle = select.poll()
            handle.register(os.pidfd_open(parent_id), select.POLLIN)
            # The id may have been another process's by then.
            if os.getppid() == parent_id:
                handle.poll()


def _leave(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)
