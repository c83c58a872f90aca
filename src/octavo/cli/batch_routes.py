"""Answers a batch's requests with the server's own routes, called without a socket."""

from __future__ import annotations

import asyncio
import json
import reprlib
from typing import Any

from starlette.types import Message

from octavo.errors import InvalidRequestError
from octavo.server.admission.limits import Limits
from octavo.server.app import build_app
from octavo.server.errors import describe_error
from octavo.server.models.registry import ModelRegistry
from octavo.server.openai.pooling import POOLING_BODIES

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", *POOLING_BODIES)


class BatchRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._app = build_app(models, Limits.none(), has_docs=False)

    async def answer(self, url: str, body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """The status and the body that the route at `url` sends. A failure is an answer too."""
        if url not in _URLS:
            message = f"`url` must be one of {', '.join(_URLS)}, but is {reprlib.repr(url)}."
            return describe_error(InvalidRequestError(message, "url"))
        if body.get("stream") and url not in POOLING_BODIES:
            message = "This request's reply cannot be streamed. Leave `stream` out."
            return describe_error(InvalidRequestError(message, "stream"))
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
        await self._app(scope, received.get, send)
        start, *pieces = sent
        return start["status"], json.loads(b"".join(piece["body"] for piece in pieces))
