"""Gets text past a template that would drop or misplace it. Marks go in, and come out of the prompt again."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from typing import Any

from octavo.common.plain_data import plain_data
from octavo.sampling_params.schemas import walk
from octavo.text.templates.messages import Message, function_of, has_text, text_of

# Digits pass unchanged through a template's filters, and leave the order of sorted keys as it is.
_MARK = "0" + "".join(secrets.choice("12345678") for _ in range(15))
_NUMBERED_MARK = re.compile(rf"{_MARK}(\d*)_")
# Gemma 4's template takes a parameter with one of these names for a part of the schema, and skips it.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def with_disguised_parameters(tools: list[Any] | None) -> list[Any] | None:
    copies: list[Any] | None = plain_data(tools, "tools")
    for tool in copies or ():
        parameters = function_of(tool).get("parameters")
        for schema in walk(parameters) if isinstance(parameters, dict) else ():
            if isinstance(properties := schema.get("properties"), dict):
                schema["properties"] = {key + f"{_MARK}_" * (key in _KEYWORDS): properties[key] for key in properties}
    return copies


def render_with_insertions(
    messages: list[Message], preamble: tuple[str, str] | None, render: Callable[[list[Message]], str]
) -> str:
    """With `preamble`, which is `CallFormat.preamble`, a message's text goes directly before its first call."""
    texts: dict[str, str] = {}
    marked = list(messages)
    for index, message in enumerate(messages if preamble else ()):
        if "tool_calls" in message and has_text(message):
            texts[str(index)] = text_of(message)
            first, *others = message["tool_calls"]
            function = {**first["function"], "name": f"{first['function']['name']}{_MARK}{index}_"}
            content = "" if isinstance(message["content"], str) else []
            marked[index] = {**message, "content": content, "tool_calls": [{**first, "function": function}, *others]}
    pieces = _NUMBERED_MARK.split(render(marked))
    for index in range(1, len(pieces), 2):
        if preamble and (text := texts.pop(pieces[index], None)):
            before, call_start, after = pieces[index - 1].rpartition(preamble[0])
            pieces[index - 1] = before + (call_start and preamble[1].format(text)) + call_start + after
    return "".join(pieces[::2])
