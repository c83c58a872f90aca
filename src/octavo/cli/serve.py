"""`octavo serve`."""

from __future__ import annotations

import gc
import ipaddress
import os
import re
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from octavo.cli.command_line import Options
from octavo.cli.loading import models_on_demand, running_models
from octavo.cli.model_settings import ServerModels
from octavo.cli.signals import EXIT_INTERRUPTED, exit_now, handling_signals
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.errors import EngineDeadError
from octavo.server.admission.limits import Limits
from octavo.server.http.access_log import adopt_uvicorn_log
from octavo.server.http.address import reserve, reserve_path
from octavo.server.listen_options import ListenOptions
from octavo.server.models.options import ModelsOptions
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.response_store import StoreOptions

if TYPE_CHECKING:
    from octavo.server.run import HttpServer

SUMMARY = (
    "Serve MODEL, or all the models on this machine, with a chat page and OpenAI's, Anthropic's and Ollama's APIs."
)
GROUPS = {
    "HTTP": ListenOptions,
    "models": ModelsOptions,
    "limits": Limits,
    "replies": ServerOptions,
    "stored responses": StoreOptions,
    "engine": EngineArgs,
}
COMMON_FLAGS = (
    *("host", "port", "api_key", "config", "models_dir", "memory_limit", "idle_timeout", "prefix_cache_dir"),
    *("served_model_name", "max_model_len", "quantization", "device"),
)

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
    listening = options.build(ListenOptions)
    limits = options.build(Limits)
    storing = options.build(StoreOptions)
    tls = listening.load_tls()
    if listening.uds and options.values.keys() & {"host", "port"}:
        logger.info("--host and --port have no effect beside --uds")
    with reserve_path(listening.uds) if listening.uds else reserve(listening.host, listening.port) as reserved:
        shutdown.socket_path, shutdown.grace_seconds = listening.uds, listening.shutdown_timeout
        is_local = bool(listening.uds) or ipaddress.ip_address(reserved.getsockname()[0]).is_loopback
        offer = ServerModels.read(options, is_private=is_local or bool(listening.api_key))
        only = offer.default if offer.is_permanent else None
        with running_models(only.arguments, only.serving) if only else models_on_demand(offer) as models:
            from octavo.server.run import HttpServer

            adopt_uvicorn_log(listening)
            shutdown.server = server = HttpServer(models, listening, reserved, tls, limits, storing)
            if only:
                # All that is loaded so far lives for ever. A collection that walked it would pause every stream.
                gc.freeze()
            url = server.start()
            logger.info("serving on %s", url)
            if not listening.uds:
                logger.info("chat at %s/", re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url))
            try:
                server.wait()
            except EngineDeadError as error:
                shutdown.status = 1
                print(f"octavo error: {error}", file=sys.stderr)
        shutdown.exit()
