"""Finds out what a chat template does with tools, and makes up for what it leaves out."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.text.call_formats import CALL_FORMATS
from octavo.text.messages import Message

_QUESTION = "octavo_question"
_OFFERED = "octavo_offered"
_CALLED = "octavo_called"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class TemplateTraits:
    ignores_tools: bool
    ignores_calls: bool
    needs_text_arguments: bool
    needs_short_ids: bool
    call_format: str | None
    reply_header: str
    """What the template writes between a user's words and the reply."""


def probe_template(source: str, render: Callable[[list[Message], list[Any] | None], str | None]) -> TemplateTraits:
    """Renders small conversations, since a template's text says little. `render` gives None on failure."""
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": _OFFERED, "description": "B", "parameters": parameters}}]

    def question() -> list[Message]:
        return [{"role": "user", "content": _QUESTION}]

    def render_call(arguments: object) -> str | None:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _CALLED, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": _OFFERED, "content": "C"}
        return render([*question(), {"role": "assistant", "content": "", "tool_calls": [call]}, result], tools)

    offer = render(question(), tools)
    with_object = render_call({"a": "b"})
    with_call = with_object or render_call('{"a": "b"}')
    ignores_calls = with_call is not None and _CALLED not in with_call
    matches = [
        name
        for name, call_format in CALL_FORMATS.items()
        if re.search(call_format.signature.replace("NAME", _CALLED), with_call or "")
    ]
    if ignores_calls and re.search(r'<tool_call>\s*\{\s*"(name|arguments)"', offer or ""):
        matches.append("hermes")
    return TemplateTraits(
        ignores_tools=offer is not None and _OFFERED not in offer,
        ignores_calls=ignores_calls,
        needs_text_arguments=with_object is None and with_call is not None,
        needs_short_ids="[TOOL_CALLS]" in source,
        call_format=matches[0] if matches else None,
        reply_header=(render(question(), None) or "").partition(_QUESTION)[2],
    )


def fit_to_template(messages: list[Message], tools: list[Any] | None, traits: TemplateTraits) -> list[Message]:
    """The conversation in a form of which the template loses nothing. `messages` is changed."""
    describes_tools = bool(tools) and traits.ignores_tools
    for message in messages:
        if (describes_tools or traits.ignores_calls) and "tool_calls" in message:
            calls = [_call_text(call["function"]) for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [_text_of(message), *calls]))
        for call in message.get("tool_calls", ()):
            if traits.needs_text_arguments:
                call["function"]["arguments"] = _to_json(call["function"]["arguments"])
            if traits.needs_short_ids:
                call["id"] = _short_id(call.get("id"))
        if traits.needs_short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id"))
    return _with_tools_described(messages, tools or []) if describes_tools else messages


def _with_tools_described(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Uses no role that the conversation lacks, and keeps turns alternating, as some templates demand."""
    turns: list[Message] = []
    # The texts of the turns that begin with a result, by their place.
    merged: dict[int, list[str]] = {}
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{_text_of(message)}\n</tool_response>"}
        if len(turns) - 1 in merged and message["role"] == "user":
            merged[len(turns) - 1].append(_text_of(message))
        else:
            if is_result:
                merged[len(turns)] = [message["content"]]
            turns.append(message)
    for place, texts in merged.items():
        turns[place]["content"] = "\n".join(texts)
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(_to_json, tools)))
    parts = [_text_of(turns[0]), instructions]
    turns[0]["content"] = "\n\n".join(parts if turns[0]["role"] == "system" else reversed(parts))
    return turns


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call_text(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{_to_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"


def _short_id(call_id: object) -> str:
    """Mistral's templates refuse any id but nine letters and digits, and a history may come from another model."""
    if isinstance(call_id, str) and _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
