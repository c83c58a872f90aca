"""A conversation as a template gets it, and how its messages belong together."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from octavo.text.parsers.call_format import CallFormat
from octavo.text.templates.messages import (
    Message,
    is_system,
    joined_content,
    with_content_format,
)

# Besides `reasoning` and `reasoning_content`, which every message with reasoning has.
OTHER_REASONING_KEYS = ("thinking", "thought", "tool_plan")
REASONING_KEYS = ("reasoning", "reasoning_content", *OTHER_REASONING_KEYS)


@dataclass(frozen=True)
class Conversation:
    """What a template gets. No rewrite changes one in place."""

    messages: list[Message]
    tools: list[Any] | None
    content_format: str
    # The model's own way to write calls, and a block of reasoning with `{}` for its text.
    call_format: CallFormat | None = None
    reasoning_block: str = ""
    # Whether the current turn's reasoning goes into its text, as such a block.
    tags_reasoning: bool = False
    # Whether text before a call is put into the prompt after the template has run.
    inserts_preambles: bool = False
    # Whether a reply without reasoning gets an empty one.
    fills_reasoning: bool = False
    # Whether the template also gets the two variables that FireFunction's demands.
    lists_functions: bool = False

    def template_messages(self) -> list[Message]:
        empty = {"reasoning_content": ""} if self.fills_reasoning else {}
        messages = reasoning_in_text(self.messages, self.reasoning_block, "") if self.tags_reasoning else self.messages
        filled = (empty | message if message["role"] == "assistant" else message for message in messages)
        return [with_content_format(message, self.content_format) for message in filled]

    def variables(self) -> dict[str, Any]:
        if not self.lists_functions:
            return {"tools": self.tools}
        functions = json.dumps(self.tools or [], ensure_ascii=False, indent=4)
        return {"tools": self.tools, "functions": functions, "datetime": date.today().isoformat()}


def opening_length(messages: Sequence[Message]) -> int:
    """How many system messages the conversation starts with."""
    return next((index for index, message in enumerate(messages) if not is_system(message)), len(messages))


def current_turn_start(messages: Sequence[Message]) -> int:
    """Reasoning before this index belongs to earlier turns: a later message followed it, or its reply has ended."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        is_answer = message["role"] == "assistant" and "tool_calls" not in message and index + 1 < len(messages)
        if is_answer or message["role"] not in ("assistant", "tool"):
            return index + 1
    return 0


def with_callers(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str, Any] | None]]:
    """Each message, and for a result the call that it answers, if that call directly precedes it."""
    waiting: OrderedDict[object, dict[str, Any]] = OrderedDict()
    for message in messages:
        call = None
        if message["role"] != "tool":
            for new in message.get("tool_calls", ()):
                waiting[new["id"] if new["id"] not in waiting else object()] = new
            if "tool_calls" not in message:
                waiting.clear()
        elif waiting:
            call = waiting.pop(message.get("tool_call_id"), None) or waiting.popitem(last=False)[1]
        yield message, call


def without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def reasoning_in_text(messages: list[Message], block: str, separator: str) -> list[Message]:
    start = current_turn_start(messages)
    rewritten = []
    for index, message in enumerate(messages):
        if index >= start and "reasoning" in message:
            thought = message["reasoning"] and block.format(message["reasoning"])
            content = joined_content([thought, message["content"]], separator)
            message = {**without(message, *REASONING_KEYS), "content": content}
        rewritten.append(message)
    return rewritten
