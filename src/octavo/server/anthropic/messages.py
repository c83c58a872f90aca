"""Anthropic's Messages API: its routes and its replies."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, Response

from octavo.server.anthropic.history import signature_holding
from octavo.server.anthropic.messages_body import CountTokensBody, MessagesBody
from octavo.server.errors import MESSAGES_URL, anthropic_error, describe_error
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody, generation_response
from octavo.server.openai.blocks import Block, BlockReply, Event
from octavo.server.openai.translation import arguments_object
from octavo.server.serving.generation import Generation
from octavo.server.serving.served_model import ServedModel

# The type of a block's deltas, and the key of their text.
_DELTA_FORMS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Four minutes. Only so long a wait is worth a text block that stays empty if the reply starts with another kind.
_PINGS_BEFORE_BLOCK = 48


def add_routes(app: FastAPI) -> None:
    @post(app, MESSAGES_URL)
    async def create_message(body: MessagesBody, context: RequestContext) -> Response:
        model = await context.use_model(body.model)
        generation = await model.prepare(body, context.reservation, context.owner)
        reply = _MessagesReply(model, body, generation)
        return await generation_response(context.reservation, generation, reply, body.stream)

    @post(app, f"{MESSAGES_URL}/count_tokens", queues=False)
    async def count_message_tokens(body: CountTokensBody, context: RequestContext) -> Response:
        model = await context.use_model(body.model)
        token_ids = await model.tokenize(body, context.reservation)
        return JsonBody({"input_tokens": len(token_ids)})


class _MessagesReply(BlockReply):
    def __init__(self, model: ServedModel, body: MessagesBody, generation: Generation) -> None:
        super().__init__()
        self._generation = generation
        self._shows_thinking = body.shows_thinking
        self._ping_count = 0
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": generation.adapter_name or model.names[0],
        }

    def whole(self) -> dict[str, Any]:
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def on_start(self) -> Iterator[Event]:
        # Unless a keep-alive is due first, this waits for the first delta, with which the cached tokens are counted.
        yield {"type": "message_start", "message": self.whole()}

    def on_idle(self) -> Iterator[Event]:
        """Claude Code gives up after ten minutes of pings alone, so a block that is open also gets an empty delta."""
        yield {"type": "ping"}
        self._ping_count += 1
        if not self.blocks and self._ping_count >= _PINGS_BEFORE_BLOCK:
            yield from self._open("text")
        if self.blocks and self.ending is None:
            yield _delta(self.blocks[-1], "")

    def on_block_start(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Event]:
        if block.kind != "reasoning" or self._shows_thinking:
            # Clients make what they can of broken arguments, so those wait until they are whole.
            yield _delta(block, "" if block.kind == "call" else piece)

    def on_block_end(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        if block.kind == "call":
            yield _delta(block, json.dumps(self._tool_input(block), ensure_ascii=False))
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: Exception) -> Iterator[Event]:
        yield anthropic_error(*describe_error(error), error)

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": self._tool_input(block)}
        signature = self._signature(block) if block.pieces else ""
        return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": signature}

    def _signature(self, block: Block) -> str:
        """Clients drop a block that has none."""
        return block.unique_id if self._shows_thinking else signature_holding(block.text)

    def _tool_input(self, block: Block) -> dict[str, Any]:
        # The stop reason then tells the client that the arguments are unfinished.
        return arguments_object(block.text, is_unfinished=self.is_cut_short and block is self.blocks[-1])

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


def _delta(block: Block, piece: str) -> Event:
    kind, key = _DELTA_FORMS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}
