"""Serves the models until it is told to stop, or an engine fails."""

from __future__ import annotations

import asyncio
import socket
import ssl
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from octavo.common.logs import logger
from octavo.errors import EngineDeadError
from octavo.server.admission.access import control_access, refusal
from octavo.server.admission.limits import Limits
from octavo.server.app import build_app
from octavo.server.http import sockets
from octavo.server.http.address import listen
from octavo.server.http.connection import Connection, Connections
from octavo.server.listen_options import ListenOptions
from octavo.server.models.registry import ModelRegistry
from octavo.server.serving.response_store import StoreOptions
from octavo.server.web.routes import PAGE_PATHS

# Longer than clients and proxies keep an idle connection, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048
# After an engine fails, the server stays up this long so that probes and clients learn why.
_FAILURE_SECONDS = 5.0
# At shutdown, clients get this long to read their error replies.
_FLUSH_SECONDS = 0.5
_POLL_SECONDS = 0.02
_SHUTDOWN_MESSAGE = "The server is shutting down, and its engine has stopped. Send the request again."


class HttpServer:
    """Replaces uvicorn's `Server`, which wakes ten times a second and cancels requests with no reply."""

    def __init__(
        self,
        models: ModelRegistry,
        listening: ListenOptions,
        reserved: socket.socket,
        tls: ssl.SSLContext | None = None,
        limits: Limits | None = None,
        storing: StoreOptions | None = None,
    ) -> None:
        limits = limits or Limits()
        self.app = build_app(models, limits, has_docs=not listening.disable_fastapi_docs, storing=storing)
        # Set here and not in uvicorn, so that routes answer whether or not the proxy strips the prefix.
        self.app.root_path = listening.root_path or ""
        address = None if listening.uds else reserved.getsockname()[0]
        self._guard = partial(control_access, options=listening, bound_address=address, page_paths=PAGE_PATHS)
        self._config = uvicorn.Config(
            self._guard(self.app), ws="none", log_config=None, timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        self._config.load()
        self.connections = Connections(
            sockets.raise_open_file_limit(), listening.max_header_bytes, limits.client_timeout
        )
        self._models, self._listening, self._reserved, self._tls = models, listening, reserved, tls
        # The server ends with these. A model that is loaded on demand is loaded again.
        self._failures = [entry.model.engine.failure for entry in models if entry.model and entry.load is None]
        self._loop = _new_loop()
        self._is_told_to_stop: Future[None] = Future()
        self._deadline = float("inf")
        self._ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="octavo-http", daemon=True)

    def start(self) -> str:
        """Serve on a thread of its own. Returns the URL."""
        sockets.keep_alive(self._reserved)
        url = listen(self._reserved, "https" if self._tls else "http")
        self._thread.start()
        return url

    def stop(self, seconds: float) -> None:
        """Take no more requests, and give the running ones this long. A later call may shorten the time."""
        # The loop may have ended.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stop, seconds)

    def wait(self) -> None:
        """Raises `EngineDeadError` if an engine has failed."""
        self._ended.result()
        if (message := self._engine_failure()) is not None:
            raise EngineDeadError(message)

    def _engine_failure(self) -> str | None:
        return next((failure.result() for failure in self._failures if failure.done()), None)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
            self._loop.close()
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self) -> None:
        listener = await self._loop.create_server(
            partial(Connection, self._config, self.connections),
            sock=self._reserved,
            backlog=_BACKLOG,
            **self._tls_settings(),
        )
        self._models.manager.update()
        for failure in map(asyncio.wrap_future, self._failures):
            failure.add_done_callback(lambda _: self._loop.call_later(_FAILURE_SECONDS, self._stop, 0))
        await asyncio.wrap_future(self._is_told_to_stop)
        listener.close()
        self.connections.is_stopping = True
        for connection in self.connections.every():
            connection.shutdown()
        if (count := len(self.connections.tasks)) and (seconds := self._deadline - self._loop.time()) > 0:
            logger.info("shutting down: waiting up to %.3g s for %d running request(s)", seconds, count)
        if not await self._wait_for_replies():
            await self._fail_unfinished()
        for connection in self.connections.every():
            connection.client_transport.drop()
        await asyncio.sleep(_POLL_SECONDS)

    def _tls_settings(self) -> dict[str, Any]:
        if self._tls is None:
            return {}
        settings = {"ssl": self._tls, "ssl_handshake_timeout": self.connections.timeout}
        if sys.platform != "win32" or sys.version_info >= (3, 11):
            # This limit would cut off a slow reader. A `ClientTransport` drops only one that has stopped.
            settings["ssl_shutdown_timeout"] = 86400
        return settings

    def _stop(self, seconds: float) -> None:
        self._deadline = min(self._deadline, self._loop.time() + seconds)
        if not self._is_told_to_stop.done():
            self._is_told_to_stop.set_result(None)

    async def _wait_for_replies(self) -> bool:
        while any(connection.is_busy() for connection in self.connections.every()):
            if self._loop.time() >= self._deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _fail_unfinished(self) -> None:
        """Waits for neither the engine's step nor a thread that prepares a request."""
        message = self._engine_failure() or _SHUTDOWN_MESSAGE

        async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
            await refusal(scope, self._listening, 503, message)(scope, receive, send)

        logger.info("ending the unfinished requests")
        refusing = self._guard(refuse)
        for connection in self.connections.every():
            await connection.answer_with(refusing)
        # A stream that has begun carries the engine's error.
        for entry in self._models.loaded():
            assert entry.model is not None
            entry.model.engine.fail_requests(message)
        self._deadline = self._loop.time() + _FLUSH_SECONDS
        await self._wait_for_replies()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
