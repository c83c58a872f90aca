"""Sends replies, streams and errors over HTTP."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.common.logs import log_fault
from octavo.server.admission.controller import SMALL_REPLY_VALUES, Reservation
from octavo.server.errors import OverloadedError, describe_error, in_protocol_form
from octavo.server.http.json_writing import ToJson, body_bytes, event_json, large_body_blocks, large_event_json
from octavo.server.serving.generation import Delta, Generation

# A CPU can take minutes over a prompt, and clients and proxies give up on a silent stream.
KEEP_ALIVE_SECONDS = 5.0
_EVENT_STREAM = b"text/event-stream; charset=utf-8"
_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    # Keeps nginx from collecting the stream.
    (b"x-accel-buffering", b"no"),
)


class Reply(Protocol):
    """One protocol's way to write a generation. A chunk is any number of whole events of its stream."""

    def value_count(self, delta: Delta) -> int:
        """Roughly how many JSON values the delta adds to the body, or will be in its chunk."""

    def body(self, choices: list[Delta]) -> dict[str, Any]: ...

    def chunk(self, delta: Delta, to_json: ToJson) -> str: ...

    def idle_chunk(self) -> str:
        """A keep-alive. It may come at any point before the last chunk."""

    def last_chunk(self, to_json: ToJson) -> str: ...

    def error_chunk(self, error: Exception) -> str: ...


class JsonBody(JSONResponse):
    def render(self, content: Any) -> bytes:
        return body_bytes(content)


def error_response(scope: Scope, error: Exception) -> Response:
    """In the form of the protocol that the path belongs to."""
    status, body = describe_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, OverloadedError):
        headers["retry-after"] = "1"
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return JsonBody(in_protocol_form(path, status, body, error), status, headers)


async def json_response(reservation: Reservation, build: Callable[[], Any], value_count: int) -> Response:
    """A large body is built and written on a thread."""
    if value_count <= SMALL_REPLY_VALUES:
        return JsonBody(build())
    blocks = await reservation.write(lambda: large_body_blocks(build()), value_count)
    reservation.hold_reply(sum(map(len, blocks)))
    return _LargeBody(blocks)


async def generation_response(
    reservation: Reservation, generation: Generation, reply: Reply, stream: bool, stream_type: bytes = _EVENT_STREAM
) -> Response:
    if stream:
        return _Stream(reservation, generation, reply, stream_type)
    deltas = await generation.collect()
    return await json_response(
        reservation, lambda: reply.body(generation.choices(deltas)), sum(map(reply.value_count, deltas))
    )


class _LargeBody(Response):
    """Sends one block at a time, so that a slow client's buffer stays small."""

    def __init__(self, blocks: list[bytes]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, blocks)))}, media_type="application/json")
        self._blocks = blocks[::-1]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._blocks:
            await send({"type": "http.response.body", "body": self._blocks.pop(), "more_body": bool(self._blocks)})
            await asyncio.sleep(0)


class _Stream(Response):
    """Speaks ASGI directly: a token costs one string and one write."""

    def __init__(self, reservation: Reservation, generation: Generation, reply: Reply, content_type: bytes) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", content_type), *_STREAM_HEADERS]
        self._reservation = reservation
        self._generation = generation
        self._reply = reply
        # Held while the reply writes a chunk, which it may do on a thread, and until that is sent.
        self._writing = asyncio.Lock()
        self._sent_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            ending = await self._send_deltas(send)
        except Exception as error:  # The status has gone out, so the stream must carry the error.
            try:
                ending = (await self._reservation.read(partial(self._reply.error_chunk, error))).encode()
            except Exception as second:
                log_fault(second)
                ending = f"event: error\ndata: {event_json(describe_error(error)[1])}\n\n".encode()
        await send({"type": "http.response.body", "body": ending})

    async def _send_deltas(self, send: Send) -> bytes:
        """Returns the last chunk."""
        reply, parse, count = self._reply, self._generation.parse, 0
        keeper = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._generation.events()) as events:
                async for delta in events:
                    async with self._writing:
                        if (count := reply.value_count(delta)) <= SMALL_REPLY_VALUES:
                            chunk = reply.chunk(parse(delta), event_json).encode()
                        else:
                            chunk = await self._reservation.write(partial(self._large_chunk, delta), count)
                        await self._send_chunk(send, chunk)
                    self._reservation.hold_output(self._generation.params, -len(delta.token_ids))
        except asyncio.CancelledError:
            keeper.cancel()
            raise
        finally:
            # A keep-alive that is being written goes out whole, since it may hold the stream's opening.
            async with self._writing:
                keeper.cancel()
        # The last chunk repeats no more than the last delta's did.
        to_json = event_json if count <= SMALL_REPLY_VALUES else large_event_json
        return await self._reservation.write(lambda: reply.last_chunk(to_json).encode(), count)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            async with self._writing:
                if time.monotonic() >= self._sent_at + KEEP_ALIVE_SECONDS:
                    await self._send_chunk(send, (await self._reservation.read(self._reply.idle_chunk)).encode())

    async def _send_chunk(self, send: Send, chunk: bytes) -> None:
        if chunk:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._sent_at = time.monotonic()

    def _large_chunk(self, delta: Delta) -> bytes:
        return self._reply.chunk(self._generation.parse(delta), large_event_json).encode()
