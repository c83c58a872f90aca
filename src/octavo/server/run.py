"""Runs the app under uvicorn until a signal stops it."""

from __future__ import annotations

import asyncio
import gc
import logging
import socket
import ssl

import uvicorn

from octavo.async_llm import AsyncLLM
from octavo.logs import logger
from octavo.server.access import control_access
from octavo.server.address import listen
from octavo.server.app import build_app
from octavo.server.listen_options import ListenOptions
from octavo.server.options import ServerOptions

# Longer than clients and proxies keep an idle connection, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: AsyncLLM) -> None:
        super().__init__(config)
        self._engine = engine

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        urls = [listen(reserved, "https" if self.config.ssl else "http") for reserved in sockets or ()]
        await super().startup(sockets)
        logger.info("serving on %s", ", ".join(urls))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ends the running requests with an error. Otherwise uvicorn would wait for each of them.
        await asyncio.to_thread(self._engine.shutdown)
        await super().shutdown(sockets)


def run_server(
    engine: AsyncLLM,
    serving: ServerOptions,
    listening: ListenOptions,
    reserved: socket.socket,
    tls: ssl.SSLContext | None,
) -> None:
    app = build_app(engine, serving)
    # Set here and not in uvicorn, so that routes answer whether or not the proxy strips the prefix.
    app.root_path = listening.root_path or ""
    _adopt_uvicorn_log(listening)
    config = uvicorn.Config(
        control_access(app, listening),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=listening.uvicorn_log_level or logger.getEffectiveLevel(),
        access_log=not listening.disable_uvicorn_access_log,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    config.load()
    config.ssl = tls
    # All that is loaded so far lives for ever. A collection that walked it would pause every stream.
    gc.freeze()
    _Server(config, engine).run([reserved])


def _adopt_uvicorn_log(listening: ListenOptions) -> None:
    logging.getLogger("uvicorn").handlers = list(logger.handlers)
    if listening.disable_access_log_for_endpoints:
        paths = [path.strip() for path in listening.disable_access_log_for_endpoints.split(",")]
        quiet = {root + path for root in ("", listening.root_path or "") for path in paths}
        # A line's arguments are the client, the method, the path with its query, and more.
        logging.getLogger("uvicorn.access").addFilter(
            lambda line: not isinstance(line.args, tuple) or str(line.args[2]).partition("?")[0] not in quiet
        )
