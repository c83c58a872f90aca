"""Sends a generation over HTTP, and aborts it when the client leaves."""

from __future__ import annotations

import asyncio
import json
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.server.generation import Delta, Generation

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Keeps nginx from collecting the stream.
    (b"x-accel-buffering", b"no"),
)


class Reply(Protocol):
    """One protocol's way to write a generation. A chunk is any number of whole server-sent events."""

    def body(self, choices: list[Delta]) -> dict[str, Any]: ...

    def chunk(self, delta: Delta) -> str: ...

    def last_chunk(self) -> str: ...

    def error_chunk(self, error: Exception) -> str: ...


class JsonBody(JSONResponse):
    def render(self, content: Any) -> bytes:
        # A lone surrogate, quoted from a request, becomes its JSON escape.
        text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


class GenerationResponse(Response):
    """Speaks ASGI directly: a token costs one string and one write."""

    def __init__(self, generation: Generation, reply: Reply, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(
            self._send_stream(send) if self._stream else self._send_body(scope, receive, send)
        )
        leaving = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            sending.cancel()
        await asyncio.wait((sending,))
        if not sending.cancelled():
            sending.result()

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = await self._generation.choices()
        await JsonBody(self._reply.body(choices))(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            async with aclosing(self._generation.events()) as events:
                async for delta in events:
                    if chunk := self._reply.chunk(delta):
                        await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
            ending = self._reply.last_chunk()
        except Exception as error:  # The status has gone out, so the stream must carry the error.
            ending = self._reply.error_chunk(error)
        await send({"type": "http.response.body", "body": ending.encode()})


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
