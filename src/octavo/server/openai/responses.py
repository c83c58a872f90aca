"""OpenAI's Responses API, without stored state: its route and its replies."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import FastAPI, Response

from octavo.server.errors import describe_error
from octavo.server.http.json_writing import ToJson
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import generation_response
from octavo.server.openai.blocks import Block, BlockReply, Event
from octavo.server.openai.responses_body import ResponsesBody
from octavo.server.serving.generation import Generation
from octavo.server.serving.served_model import ServedModel

# About so much of a request, such as its tools, makes one value of what the reply repeats.
_BODY_BYTES_A_VALUE = 32
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def add_routes(app: FastAPI) -> None:
    @post(app, "/v1/responses")
    async def create_response(body: ResponsesBody, context: RequestContext) -> Response:
        model = context.resolve_model(body.model)
        generation = await model.prepare(body, context.reservation)
        reply = _ResponsesReply(model, body, generation, context.reservation.body_bytes // _BODY_BYTES_A_VALUE)
        return await generation_response(context.reservation, generation, reply, body.stream)


class _ResponsesReply(BlockReply):
    def __init__(self, model: ServedModel, body: ResponsesBody, generation: Generation, head_value_count: int) -> None:
        super().__init__(head_value_count)
        self._generation = generation
        self._sequence_numbers = itertools.count()
        defaults = model.engine.config.default_sampling
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.adapter_name or model.names[0],
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": defaults.get("temperature", 1.0) if body.temperature is None else body.temperature,
            "top_p": defaults.get("top_p", 1.0) if body.top_p is None else body.top_p,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": {"type": "text"}, **(body.text or {})},
            "reasoning": body.reasoning,
            "metadata": body.metadata or {},
            "truncation": "disabled",
            "previous_response_id": None,
            "background": False,
            "store": False,
        }

    def whole(self) -> dict[str, Any]:
        usage = self._generation.usage
        response = {
            **self._head,
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                # Caching is free, so no token is counted as written.
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self.is_cut_short:
            return {**response, "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**response, "status": "completed", "completed_at": int(time.time())}

    def write(self, events: Iterable[Event], to_json: ToJson) -> str:
        numbered = ({**event, "sequence_number": next(self._sequence_numbers)} for event in events)
        return super().write(numbered, to_json)

    def on_start(self) -> Iterator[Event]:
        yield {"type": "response.created", "response": self._head}
        yield {"type": "response.in_progress", "response": self._head}

    def on_block_start(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **_location(block), "part": _part(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Event]:
        yield _text_event(block, "delta", delta=piece)

    def on_block_end(self, block: Block) -> Iterator[Event]:
        if block.kind == "call":
            yield _text_event(block, "done", name=block.name, arguments=block.text)
        else:
            yield _text_event(block, "done", text=block.text)
            yield {"type": "response.content_part.done", **_location(block), "part": _part(block)}
        item = self._item(block, self._status(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def on_end(self) -> Iterator[Event]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def on_error(self, error: Exception) -> Iterator[Event]:
        status, body = describe_error(error)
        details = body["error"]
        failure = {"code": "invalid_prompt" if status < 500 else "server_error", "message": details["message"]}
        output = self.whole()["output"]
        if output:
            output[-1]["status"] = "incomplete"
        response = {**self._head, "status": "failed", "error": failure, "output": output}
        yield {"type": "response.failed", "response": response}
        # The `openai` client raises only for an event that has the key "error".
        yield {"type": "error", **failure, "param": details["param"], "error": details}

    def _status(self, block: Block) -> str:
        return "incomplete" if self.is_cut_short and block is self.blocks[-1] else "completed"

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
        return {**item, "type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.unique_id}"


def _location(block: Block) -> dict[str, Any]:
    location = {"item_id": _item_id(block), "output_index": block.index}
    return location if block.kind == "call" else {**location, "content_index": 0}


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _text_event(block: Block, step: str, **fields: object) -> Event:
    event = {"type": f"{_EVENT_STEMS[block.kind]}.{step}", **_location(block), **fields}
    if block.kind == "text":
        event["logprobs"] = []
    return event
