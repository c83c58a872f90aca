"""`octavo serve`."""

from __future__ import annotations

import gc
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from octavo.cli.command_line import Options
from octavo.cli.loading import running_models
from octavo.cli.signals import EXIT_INTERRUPTED, exit_now, handling_signals
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.errors import EngineDeadError
from octavo.server.admission.limits import Limits
from octavo.server.http.access_log import adopt_uvicorn_log
from octavo.server.http.address import reserve, reserve_path
from octavo.server.listen_options import ListenOptions
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.response_store import StoreOptions

if TYPE_CHECKING:
    from octavo.server.run import HttpServer

SUMMARY = "Serve a model through OpenAI's HTTP API."
GROUPS = {
    "HTTP": ListenOptions,
    "limits": Limits,
    "replies": ServerOptions,
    "stored responses": StoreOptions,
    "engine": EngineArgs,
}

# How long an orderly end may take, once the requests' time is up.
_EXIT_SECONDS = 3.0


class _Shutdown:
    """What a signal does at each stage, and the exit status that follows."""

    def __init__(self) -> None:
        self.server: HttpServer | None = None
        self.socket_path: str | None = None
        self.grace_seconds = 0.0
        self.status = 0

    def on_signal(self, is_interrupt: bool) -> None:
        if is_interrupt:
            self.status = self.status or EXIT_INTERRUPTED
        if self.server is None:
            self.exit()
        self._remove_socket()
        seconds, self.grace_seconds = 0.0 if is_interrupt else self.grace_seconds, 0.0
        self.server.stop(seconds)
        timer = threading.Timer(min(seconds + _EXIT_SECONDS, threading.TIMEOUT_MAX), self.exit)
        timer.daemon = True
        timer.start()

    def exit(self) -> NoReturn:
        self._remove_socket()
        exit_now(self.status)

    def _remove_socket(self) -> None:
        """Only once, since the next server may take the path while this one finishes its requests."""
        path, self.socket_path = self.socket_path, None
        if path is not None:
            with suppress(OSError):
                os.unlink(path)


def run(options: Options) -> None:
    """Once it has served, this ends the process."""
    shutdown = _Shutdown()
    with handling_signals(shutdown.on_signal):
        _serve(options, shutdown)


def _serve(options: Options, shutdown: _Shutdown) -> NoReturn:
    arguments = options.build(EngineArgs)
    serving = options.build(ServerOptions)
    listening = options.build(ListenOptions)
    limits = options.build(Limits)
    storing = options.build(StoreOptions)
    tls = listening.load_tls()
    if listening.uds and options.values.keys() & {"host", "port"}:
        logger.info("--host and --port have no effect beside --uds")
    with reserve_path(listening.uds) if listening.uds else reserve(listening.host, listening.port) as reserved:
        shutdown.socket_path, shutdown.grace_seconds = listening.uds, listening.shutdown_timeout
        with running_models(arguments, serving) as models:
            from octavo.server.run import HttpServer

            adopt_uvicorn_log(listening)
            shutdown.server = server = HttpServer(models, listening, reserved, tls, limits, storing)
            # All that is loaded so far lives for ever. A collection that walked it would pause every stream.
            gc.freeze()
            logger.info("serving on %s", server.start())
            try:
                server.wait()
            except EngineDeadError as error:
                shutdown.status = 1
                print(f"octavo error: {error}", file=sys.stderr)
        shutdown.exit()
