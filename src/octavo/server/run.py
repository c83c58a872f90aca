"""Runs the app under uvicorn until a signal stops it."""

from __future__ import annotations

import asyncio
import gc
import socket
from collections.abc import Sequence

import uvicorn

from octavo.async_llm import AsyncLLM
from octavo.logs import logger
from octavo.server.address import listen
from octavo.server.app import build_app

# Longer than clients and proxies keep an idle connection, so that they never reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: AsyncLLM) -> None:
        super().__init__(config)
        self._engine = engine

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        urls = [listen(reserved) for reserved in sockets or ()]
        await super().startup(sockets)
        logger.info("serving on %s", ", ".join(urls))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ends the running requests with an error. Otherwise uvicorn would wait for each of them.
        await asyncio.to_thread(self._engine.shutdown)
        await super().shutdown(sockets)


def run_server(engine: AsyncLLM, model_names: Sequence[str], reserved: socket.socket) -> None:
    config = uvicorn.Config(
        build_app(engine, model_names),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    # All that is loaded so far lives for ever. A collection that walked it would pause every stream.
    gc.freeze()
    _Server(config, engine).run([reserved])
