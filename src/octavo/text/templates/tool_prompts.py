"""Finds out what a chat template does with tools, and writes tools as text for one that leaves them out."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.text.parsers.call_formats import CALL_FORMATS
from octavo.text.parsers.reasoning_formats import find_reasoning_format
from octavo.text.templates.messages import Content, Message, joined_content

_QUESTION = "octavo_question"
_LISTED = "octavo_offered"
CALLED = "octavo_called"
_SPEAKER = re.compile("assistant|model", re.IGNORECASE)
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
HOW_TO_CALL = """To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{"name": <function name>, "arguments": <JSON object>}
</tool_call>"""


@dataclass(frozen=True)
class TemplateTraits:
    ignores_tools: bool
    needs_text_arguments: bool
    needs_short_ids: bool
    runs_replies_together: bool
    """Whether an assistant's message that follows another lacks the header that names its speaker."""
    call_format: str | None
    rendered_call: str
    """A prompt with a call of `CALLED`."""
    reasoning_block: str
    """The model's block of reasoning, with `{}` for its text, if the template leaves one in an earlier reply."""
    reply_header: str
    """What the template writes between a user's words and the reply."""


def probe_template(source: str, render: Callable[[list[Message], list[Any] | None], str | None]) -> TemplateTraits:
    """Renders small conversations, since a template's text says little. `render` gives None on failure."""
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": _LISTED, "description": "B", "parameters": parameters}}]

    def question() -> list[Message]:
        return [{"role": "user", "content": _QUESTION}]

    def render_call(arguments: object) -> str | None:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": CALLED, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": _LISTED, "content": "C"}
        reply = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [call]}
        return render([*question(), reply, result], tools)

    with_tools = render(question(), tools)
    with_object = render_call({"a": "b"})
    with_call = with_object or render_call('{"a": "b"}')
    ignores_calls = with_call is not None and CALLED not in with_call
    matches = [
        name
        for name, call_format in CALL_FORMATS.items()
        if re.search(call_format.signature.replace("NAME", CALLED).replace("KEY", "a"), with_call or "")
    ]
    if ignores_calls:
        announced = {name: form.announcement for name, form in CALL_FORMATS.items() if form.announcement}
        matches += [name for name, pattern in announced.items() if re.search(pattern, with_tools or "")]
    replies = [{"role": "assistant", "content": text} for text in (_LISTED, CALLED)]
    gaps = re.split(f"{_QUESTION}|{_LISTED}|{CALLED}", render([*question(), *replies], None) or "")[1:-1]
    block = reasoning.written if (reasoning := find_reasoning_format(source)) else ""
    thought = {"role": "assistant", "content": block.format(CALLED) + _LISTED}
    with_block = (block and render([*question(), thought, *question()], None)) or ""
    return TemplateTraits(
        runs_replies_together=[bool(_SPEAKER.search(gap)) for gap in gaps] == [True, False],
        ignores_tools=with_tools is not None and _LISTED not in with_tools,
        needs_text_arguments=with_object is None and with_call is not None,
        needs_short_ids="[TOOL_CALLS]" in source,
        call_format=matches[0] if matches else None,
        rendered_call=with_call or "",
        reasoning_block=block if CALLED in with_block else "",
        reply_header=(render(question(), None) or "").partition(_QUESTION)[2],
    )


def in_template_form(message: Message, traits: TemplateTraits) -> Message:
    """With its calls' arguments and ids as the template takes them."""
    calls = message.get("tool_calls", ())
    if traits.needs_text_arguments:
        calls = [
            {**call, "function": {**call["function"], "arguments": _to_json(call["function"]["arguments"])}}
            for call in calls
        ]
    if traits.needs_short_ids:
        calls = [{**call, "id": _short_id(call["id"])} for call in calls]
        if message["role"] == "tool":
            message = {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return {**message, "tool_calls": calls} if calls else message


def describe_tools(tools: list[Any]) -> str:
    return "\n".join(["You can call these functions:", "<tools>", *map(_to_json, tools), "</tools>", "", HOW_TO_CALL])


def call_text(call: dict[str, Any]) -> str:
    function = call["function"]
    return f"<tool_call>\n{_to_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"


def result_text(content: Content) -> Content:
    return joined_content(["<tool_response>", content, "</tool_response>"], "\n")


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short_id(call_id: object) -> str:
    """Mistral's templates refuse any id but nine letters and digits, and a history may come from another model."""
    if isinstance(call_id, str) and _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
