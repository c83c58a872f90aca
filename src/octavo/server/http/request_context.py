"""Receives, parses and admits every request that has a body, and cancels its work if the client disconnects."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from octavo.server.admission.access import owner_of
from octavo.server.admission.controller import SMALL_BODY_BYTES, VALUE_BYTES, AdmissionController, Reservation
from octavo.server.errors import ClientLeftError, MalformedBodyError, TooLargeError
from octavo.server.http.fields import MAX_LABEL_LENGTH, validate_body
from octavo.server.http.json_reading import NOT_AN_OBJECT, check_shape, parse_object
from octavo.server.http.json_shape import Shape
from octavo.server.http.responses import error_response
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry
from octavo.server.serving.served_model import ServedModel

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Response]])

# Other types are refused, since a web page may send some of them to any site without a CORS preflight.
_JSON_TYPE = re.compile(r"\s*application/([^;\s]+\+)?json\s*(;|$)", re.IGNORECASE)
_SLOWEST_BYTES_A_SECOND = 4096
# A connection, its tasks and its headers.
_REQUEST_BYTES = 16 * 2**10


class RequestContext(Request):
    """A request that has been admitted."""

    reservation: Reservation
    models: ModelRegistry
    # The model that it keeps loaded.
    entry: ModelEntry | None = None

    async def use_model(self, name: str | None) -> ServedModel:
        """Waits until the model is loaded, and keeps it so until the request ends. Once for a request."""
        entry = await self.models.resolve(name)
        is_adapter = name in entry.adapters
        model = await self.models.manager.acquire(entry)
        self.entry = entry
        if is_adapter:
            # It may have been unloaded meanwhile.
            self.models.require(name)
        return model

    def release_model(self) -> None:
        if self.entry is not None:
            self.models.manager.release(self.entry)
            return
        # Its body has taken memory, which an engine gives back once it is idle.
        for entry in self.models.loaded()[:1]:
            assert entry.model is not None
            entry.model.engine.release_when_idle()

    @property
    def owner(self) -> bytes:
        return owner_of(self.scope)

    @property
    def request_id(self) -> str:
        return self.headers.get("x-request-id", "")[:MAX_LABEL_LENGTH]


def post(
    app: FastAPI, path: str, *, queues: bool = True, needs_json_type: bool = True, **described: Any
) -> Callable[[_Handler], _Handler]:
    """Like `app.post`, for a handler of `(body, context)`. FastAPI describes the route, and does not read its body.

    `queues` is false for a route that adds no sequence to the engine's queue. Without `needs_json_type`, only a web
    page has to declare its body as JSON.
    """

    def add(handler: _Handler) -> _Handler:
        body_type = get_type_hints(handler)["body"]
        response = _AdmittedResponse(
            app.state.admission, app.state.models, handler, body_type, int(queues), needs_json_type
        )

        class Route(APIRoute):
            def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
                return response.get

        app.router.add_api_route(path, handler, methods=["POST"], route_class_override=Route, **described)
        return handler

    return add


@dataclass
class _AdmittedResponse(Response):
    """The response to every request of a route, so that one call spans a request from its first byte to its last."""

    admission: AdmissionController
    models: ModelRegistry
    handler: Callable[..., Awaitable[Response]]
    body_type: Any
    sequence_count: int
    needs_json_type: bool

    async def get(self, request: Request) -> Response:
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, receive)
        context.reservation = Reservation(self.admission)
        context.models = self.models
        receiver = _BodyReceiver(context, self.admission.limits.max_body_bytes, self.admission.limits.client_timeout)
        try:
            with closing(context.reservation):
                content = await receiver.receive(context.reservation, self.sequence_count)
                await _unless_client_leaves(asyncio.create_task(self._answer(context, content, send)), receive)
            return
        except ClientLeftError:
            return
        except Exception as error:
            refusal = error_response(scope, error)
        if receiver.expects_more:
            refusal.headers["connection"] = "close"
        await refusal(scope, receive, send)

    async def _answer(self, context: RequestContext, content: bytearray, send: Send) -> None:
        try:
            if self.sequence_count:
                context.reservation.hold_sequences(self.sequence_count)
            needs_type = self.needs_json_type or "origin" in context.headers
            if needs_type and not _JSON_TYPE.match(context.headers.get("content-type", "")):
                raise MalformedBodyError(NOT_AN_OBJECT)
            body = await context.reservation.read(lambda: self._read(content, context.reservation))
            response = await self.handler(body, context)
            await response(context.scope, context.receive, send)
        finally:
            content.clear()
            # Now, since the client's next request may come before the task that waits for this one runs.
            context.reservation.close()
            context.release_model()

    def _read(self, content: bytearray, reservation: Reservation) -> object:
        limits = self.admission.limits
        shape = check_shape(content, Shape(limits.max_json_depth, limits.max_json_values))
        # One wide character makes Python keep its whole string in four bytes a character.
        reservation.hold_bytes(shape.value_count * VALUE_BYTES + (0 if shape.is_ascii else 3 * len(content)))
        body = parse_object(content)
        content.clear()
        return body if self.body_type == dict[str, Any] else validate_body(self.body_type, body)


async def _unless_client_leaves(working: asyncio.Task[None], receive: Receive) -> None:
    leaving = asyncio.create_task(_wait_for_disconnect(receive))
    leaving.add_done_callback(working.cancel)
    try:
        await working
    except asyncio.CancelledError:
        if not leaving.done():
            raise
    finally:
        leaving.cancel()
        # A failure's traceback holds this frame. Through the task that would be a cycle, with the body in it.
        del working, leaving


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _BodyReceiver:
    def __init__(self, request: Request, max_bytes: int, timeout: float) -> None:
        self._request = request
        self._max_bytes = max_bytes
        self._timeout = timeout
        # Whether the client is still sending, as far as we know.
        self.expects_more = True

    async def receive(self, reservation: Reservation, sequence_count: int) -> bytearray:
        """Memory is reserved as bytes arrive, so that a large Content-Length alone takes none from other requests."""
        declared = self._request.headers.get("content-length", "").strip()
        length = int(declared) if declared.isdecimal() else None
        self._check_length(length or 0)
        # A small body is read even if it will be refused, so that its connection can be used again.
        if length is None or length > SMALL_BODY_BYTES:
            reservation.check_capacity(sequence_count, length or 0)
        content, timeout = bytearray(), self._timeout
        deadline = time.monotonic() + timeout
        while self.expects_more:
            piece = await self._next_piece(deadline)
            self._check_length(len(content) + len(piece))
            reservation.hold_bytes(len(piece) + (0 if self.expects_more else _REQUEST_BYTES))
            content += piece
            deadline = min(deadline + len(piece) / _SLOWEST_BYTES_A_SECOND, time.monotonic() + timeout)
        reservation.body_bytes = len(content)
        return content

    async def _next_piece(self, deadline: float) -> bytes:
        try:
            message: Message = await asyncio.wait_for(self._request.receive(), max(deadline - time.monotonic(), 0.001))
        except asyncio.TimeoutError:
            raise HTTPException(
                408,
                f"The body stopped, or fell behind {_SLOWEST_BYTES_A_SECOND} bytes a second, for "
                f"{self._timeout:g} seconds. Send it again, or raise --client-timeout.",
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        self.expects_more = message.get("more_body", False)
        piece: bytes = message.get("body", b"")
        return piece

    def _check_length(self, length: int) -> None:
        if length > self._max_bytes:
            raise TooLargeError(
                f"The body is larger than {self._max_bytes} bytes. Send less, or raise --max-body-bytes."
            )
