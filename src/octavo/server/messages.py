"""Anthropic's Messages API: its routes, its replies and its errors."""

from __future__ import annotations

import json
import uuid
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import from_json

from octavo.server.blocks import Block, BlockReply, Event
from octavo.server.errors import describe_error
from octavo.server.generation import Generation
from octavo.server.messages_body import CountTokensBody, MessagesBody
from octavo.server.service import ModelService
from octavo.server.transport import GenerationResponse, JsonBody

_PATH = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
# The type of a block's deltas, and the key of their text.
_DELTA_FORMS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def add_routes(app: FastAPI, service: ModelService) -> None:
    """Call this after the app has its exception handlers, which it wraps."""
    for kind, handler in list(app.exception_handlers.items()):
        app.add_exception_handler(kind, partial(_reword_error, handler))

    @app.post(_PATH)
    async def create_message(body: MessagesBody) -> Response:
        generation = await service.prepare(body.to_call())
        return GenerationResponse(generation, _MessagesReply(service, body, generation), body.stream)

    @app.post(f"{_PATH}/count_tokens")
    async def count_message_tokens(body: CountTokensBody) -> Response:
        return JsonBody({"input_tokens": await service.count_tokens(body.to_call())})


async def _reword_error(handler: Callable[..., Any], request: Request, error: Exception) -> Response:
    pending: Awaitable[Response] = handler(request, error)
    response = await pending
    if not request.scope["path"].removeprefix(request.scope.get("root_path", "")).startswith(_PATH):
        return response
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return JsonBody(_error(response.status_code, json.loads(bytes(response.body))), response.status_code, headers)


def _error(status: int, openai_body: dict[str, Any]) -> Event:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message, field = openai_body["error"]["message"], openai_body["error"]["param"]
    # This form has no other place for the field.
    if field and f"`{field}" not in message:
        message = f"{field}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class _MessagesReply(BlockReply):
    def __init__(self, service: ModelService, body: MessagesBody, generation: Generation) -> None:
        super().__init__()
        self._generation = generation
        self._shows_thinking = body.shows_thinking
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": generation.adapter_name or service.names[0],
        }

    def whole(self) -> dict[str, Any]:
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def on_start(self) -> Iterator[Event]:
        # The first delta has come, so the count of cached tokens is known.
        yield {"type": "message_start", "message": self.whole()}

    def on_block_start(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Event]:
        if block.kind != "reasoning" or self._shows_thinking:
            kind, key = _DELTA_FORMS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def on_block_end(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.unique_id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: Exception) -> Iterator[Event]:
        yield _error(*describe_error(error))

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _tool_input(block.text)}
        # Clients drop a block that has no signature. Nothing checks it when it comes back.
        signature = block.unique_id if block.pieces else ""
        return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": signature}

    def _stop(self) -> dict[str, Any]:
        reason = sequence = None
        if self.is_cut_short:
            reason = "max_tokens"
        elif self.ending is not None and isinstance(self.ending.stop_reason, str):
            reason, sequence = "stop_sequence", self.ending.stop_reason
        elif self.ending is not None:
            reason = "tool_use" if self.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, Any]:
        usage = self._generation.usage
        return {
            # Unlike OpenAI's, these three counts add up to the prompt.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens or 0},
        }


def _tool_input(arguments: str) -> dict[str, Any]:
    """Of arguments that were cut short, the part that a client makes of their stream."""
    try:
        value = from_json(arguments, allow_partial=True)
        # A number such as 1e999 reads as infinity, which JSON cannot hold.
        json.dumps(value, allow_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
