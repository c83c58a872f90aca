"""Writes a generation as a response of OpenAI's Responses API, whole or as events."""

from __future__ import annotations

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from octavo.errors import ContextLengthError
from octavo.server.admission.controller import SMALL_REPLY_VALUES
from octavo.server.errors import describe_error
from octavo.server.http.json_writing import ToJson
from octavo.server.openai.blocks import Block, BlockReply, Event
from octavo.server.openai.responses_body import ResponsesBody
from octavo.server.openai.responses_history import History, item_id
from octavo.server.openai.responses_tools import Tool, custom_input
from octavo.server.serving.generation import Delta, Usage
from octavo.server.serving.served_model import ServedModel
from octavo.text.reply_plan import ToolCallPiece

# By the kind of a block, or that of the tool that it calls.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "function": "response.function_call_arguments",
    "custom": "response.custom_tool_call_input",
}


class ResponsesReply(BlockReply):
    def __init__(
        self, model: ServedModel, name: str | None, body: ResponsesBody, history: History, head_value_count: int
    ) -> None:
        super().__init__(head_value_count)
        # The generation's, once there is one.
        self.usage = Usage(0)
        self._body, self._history = body, history
        self._id = f"resp_{uuid.uuid4().hex}"
        self._is_head_small = head_value_count <= SMALL_REPLY_VALUES
        self._tools: dict[int, Tool] = {}
        self._sequence_numbers = itertools.count()
        defaults = model.engine.config.default_sampling
        self._head = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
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
            "previous_response_id": body.previous_response_id,
            "background": False,
            "store": history.keeps,
        }

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        return super().body(list(map(self._with_dictated_call, choices)))

    def chunk(self, delta: Delta, to_json: ToJson) -> str:
        return super().chunk(self._with_dictated_call(delta), to_json)

    def whole(self) -> dict[str, Any]:
        """It is stored before the client sees its end, since the next request may follow at once."""
        usage = self.usage
        response: dict[str, Any] = {
            **self._head,
            "output": self._output(),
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
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        return {**response, "store": self._history.keep(response)}

    def write(self, events: Iterable[Event], to_json: ToJson) -> str:
        numbered = ({**event, "sequence_number": next(self._sequence_numbers)} for event in events)
        return super().write(numbered, to_json)

    def on_start(self) -> Iterator[Event]:
        yield {"type": "response.created", "response": self._head}
        yield {"type": "response.in_progress", "response": self._head}

    def on_idle(self) -> Iterator[Event]:
        """Events that every client knows, where there is one. Some take `in_progress` to replace the output so far."""
        if not self.blocks and self._is_head_small:
            yield {"type": "response.in_progress", "response": self._head}
        elif self.blocks and self.ending is None and self._kind(self.blocks[-1]) in _EVENT_STEMS:
            yield self._text_event(self.blocks[-1], "delta", delta="")
        else:
            yield from super().on_idle()

    def on_block_start(self, block: Block) -> Iterator[Event]:
        if block.kind == "call":
            self._tools[block.index] = self._body.toolbox.called(block.name or "")
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._location(block), "part": _part(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Event]:
        if self._is_passed_on(block):
            yield self._text_event(block, "delta", delta=piece)

    def on_block_end(self, block: Block) -> Iterator[Event]:
        item = self._item(block, self._status(block))
        if (kind := self._kind(block)) == "function":
            yield self._text_event(block, "done", name=item["name"], arguments=block.text)
        elif kind == "custom":
            if not self._is_passed_on(block):
                yield self._text_event(block, "delta", delta=item["input"])
            yield self._text_event(block, "done", input=item["input"])
        elif block.kind != "call":
            yield self._text_event(block, "done", text=block.text)
            yield {"type": "response.content_part.done", **self._location(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def on_end(self) -> Iterator[Event]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def on_error(self, error: Exception) -> Iterator[Event]:
        status, body = describe_error(error)
        details = body["error"]
        code = "invalid_prompt" if status < 500 else "server_error"
        if isinstance(error, ContextLengthError):
            code = details["code"] = "context_length_exceeded"
        failure = {"code": code, "message": details["message"]}
        output = self._output()
        if output:
            output[-1]["status"] = "incomplete"
        response = {**self._head, "status": "failed", "error": failure, "output": output, "store": False}
        yield {"type": "response.failed", "response": response}
        # The `openai` client raises only for an event that has the key "error".
        yield {"type": "error", **failure, "param": details["param"], "error": details}

    def _with_dictated_call(self, delta: Delta) -> Delta:
        """Under a custom tool's grammar, the answer's text is the call's input."""
        if (tool := self._body.toolbox.dictated) is None or not (delta.text or delta.finish_reason == "stop"):
            return delta
        piece = ToolCallPiece(0, self._id.replace("resp", "call"), tool.full_name, delta.text)
        return replace(delta, text="", tool_calls=[piece])

    def _kind(self, block: Block) -> str:
        return self._tools[block.index].kind if block.kind == "call" else block.kind

    def _is_passed_on(self, block: Block) -> bool:
        """Whether the client gets the block's text as it is. The others hold JSON, which is read once it is whole."""
        return self._kind(block) not in ("custom", "tool_search") or self._body.toolbox.dictated is not None

    def _status(self, block: Block) -> str:
        return "incomplete" if self.is_cut_short and block is self.blocks[-1] else "completed"

    def _output(self) -> list[dict[str, Any]]:
        return [self._item(block, self._status(block)) for block in self.blocks]

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
        tool, text = self._tools[block.index], block.text
        item["call_id"] = block.call_id
        if tool.kind == "tool_search":
            return {**item, "type": "tool_search_call", "execution": "client", "arguments": _search_arguments(text)}
        item |= {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
        if tool.kind == "function":
            return {**item, "type": "function_call", "arguments": text}
        if not self._is_passed_on(block):
            text = custom_input(text, is_unfinished=status == "incomplete")
        return {**item, "type": "custom_tool_call", "input": text}

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[self._kind(block)], self._id, block.index)

    def _location(self, block: Block) -> dict[str, Any]:
        location = {"item_id": self._item_id(block), "output_index": block.index}
        return location if block.kind == "call" else {**location, "content_index": 0}

    def _text_event(self, block: Block, step: str, **fields: object) -> Event:
        event = {"type": f"{_EVENT_STEMS[self._kind(block)]}.{step}", **self._location(block), **fields}
        if block.kind == "text":
            event["logprobs"] = []
        return event


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _search_arguments(text: str) -> object:
    """An object, or else the text as the model wrote it."""
    with suppress(ValueError):
        value = from_json(text or "{}")
        # A number such as 1e999 reads as infinity, which JSON cannot hold.
        json.dumps(value, allow_nan=False)
        return value
    return text
