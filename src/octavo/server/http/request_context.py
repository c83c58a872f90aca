"""The one way in for every request that has a body: its limits, its client's leaving, and its failures."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from octavo.server.admission.controller import VALUE_BYTES, Reservation
from octavo.server.errors import ClientLeftError, MalformedBodyError
from octavo.server.http.fields import MAX_LABEL_LENGTH, validate_body
from octavo.server.http.json_reading import NOT_AN_OBJECT, check_shape, parse_object
from octavo.server.http.json_shape import Shape
from octavo.server.http.receiving import BodyReceiver
from octavo.server.http.responses import error_response
from octavo.server.serving.served_model import ModelService

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[Response]])

# No other type: a web page may send those to any site without asking it first.
_JSON_TYPE = re.compile(r"\s*application/([^;\s]+\+)?json\s*(;|$)", re.IGNORECASE)


class RequestContext(Request):
    """A request that has been let in."""

    reservation: Reservation

    @property
    def request_id(self) -> str:
        return self.headers.get("x-request-id", "")[:MAX_LABEL_LENGTH]


def post(
    app: FastAPI, service: ModelService, path: str, *, queues: bool = True, **described: Any
) -> Callable[[_Handler], _Handler]:
    """Like `app.post`, for a handler of `(body, visit)`. FastAPI describes the route, and does not read its body.

    `queues` is false for a route that needs no place in the engine's queue.
    """

    def add(handler: _Handler) -> _Handler:
        door = _AdmittedResponse(service, handler, get_type_hints(handler)["body"], int(queues))

        class Route(APIRoute):
            def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
                return door.open

        app.router.add_api_route(path, handler, methods=["POST"], route_class_override=Route, **described)
        return handler

    return add


@dataclass
class _AdmittedResponse(Response):
    """It is the response to all its requests, so that one frame spans each from its first byte to its last."""

    service: ModelService
    handler: Callable[..., Awaitable[Response]]
    body_type: Any
    places: int

    async def open(self, request: Request) -> Response:
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, receive)
        context.reservation = Reservation(self.service.admission)
        receiver = BodyReceiver(context, self.service.limits.max_body_bytes, self.service.limits.client_timeout)
        try:
            with closing(context.reservation):
                content = await receiver.receive(context.reservation, self.places)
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
            if self.places:
                context.reservation.hold_places(self.places)
            if not _JSON_TYPE.match(context.headers.get("content-type", "")):
                raise MalformedBodyError(NOT_AN_OBJECT)
            body = await context.reservation.read(lambda: self._read(content, context.reservation))
            response = await self.handler(body, context)
            await response(context.scope, context.receive, send)
        finally:
            content.clear()
            # Now, since the client's next request may come before the task that waits for this one runs.
            context.reservation.close()
            self.service.engine.release_when_idle()

    def _read(self, content: bytearray, reservation: Reservation) -> object:
        limits = self.service.limits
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
