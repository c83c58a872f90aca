"""Checks a conversation in OpenAI's format, and copies it into plain data for a chat template."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from octavo.common.plain_data import plain_data
from octavo.errors import InvalidRequestError

Message = dict[str, Any]
Content = str | list[dict[str, Any]]
_REASONING_NAMES = ("reasoning", "reasoning_content", "thinking")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
# Some clients send no id, and templates print it. Mistral's demand nine letters or digits.
_DEFAULT_CALL_ID = "call00000"


def read_messages(messages: Sequence[Any]) -> list[Message]:
    """Every message that is returned has a role, and content that is a string or a list of parts.

    Each part has a `text`. That of an image is its placeholder, which the caller has put there.
    """
    conversation = plain_data(messages, "messages")
    if not isinstance(conversation, list) or not conversation:
        raise InvalidRequestError("`messages` must be a list of at least one message.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(conversation)]


def function_of(tool: Any) -> dict[str, Any]:
    """Transformers takes a function with or without OpenAI's wrapper. Empty for anything else."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def with_content_format(message: Message, content_format: str) -> Message:
    """`string` joins parts with newlines, `openai` makes a string one part, and `either` changes nothing.

    `user` is `openai` for the user's messages, and `string` for the others.
    """
    if content_format == "user":
        content_format = "openai" if message["role"] == "user" else "string"
    if content_format == "string":
        return {**message, "content": text_of(message)}
    if content_format == "openai" and isinstance(message["content"], str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def has_text(message: Message) -> bool:
    return bool(text_of(message).strip())


def images_of(message: Message) -> list[str]:
    """The placeholder of each."""
    content = message["content"]
    return [] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "image"]


def has_result_image(message: Message) -> bool:
    return message["role"] == "tool" and bool(images_of(message))


def joined_content(contents: Iterable[Content], separator: str) -> Content:
    """One string, or with images one part for the text between two of them."""
    parts: list[dict[str, Any]] = []
    pieces = ({"type": "text", "text": content} if isinstance(content, str) else content for content in contents)
    every_part = (part for piece in pieces for part in (piece if isinstance(piece, list) else [piece]))
    for kind, run in groupby(every_part, lambda part: part["type"]):
        if kind == "image":
            parts += run
        elif text := separator.join(part["text"] for part in run if part["text"]):
            parts.append({"type": "text", "text": text})
    return parts if any(part["type"] == "image" for part in parts) else "".join(part["text"] for part in parts)


def _read_message(message: object, field: str) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequestError(f"`{field}` must be an object with `role` and `content`.", field)
    # Templates ask whether a key is present, and would print a null as "None".
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequestError(f'`{field}.role` must be a string, such as "user".', f"{field}.role")
    # OpenAI's older form of a call and its result, which templates do not read.
    if message["role"] == "function":
        message |= {"role": "tool", "tool_call_id": _DEFAULT_CALL_ID}
    if (function := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": function}]
    if not isinstance(message.get("tool_call_id", ""), str):
        raise InvalidRequestError(f"`{field}.tool_call_id` must be a string.", f"{field}.tool_call_id")
    if message["role"] in ("assistant", "tool"):
        message.setdefault("content", "")
    content, thoughts = message.get("content"), []
    if isinstance(content, list):
        parts = []
        for index, part in enumerate(content):
            if message["role"] == "assistant" and isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
                thoughts.append(_read_thought(part, f"{field}.content[{index}]"))
            else:
                parts.append(_read_part(part, f"{field}.content[{index}]"))
        message["content"] = parts or ("" if thoughts else [])
    elif not isinstance(content, str):
        raise InvalidRequestError(f"`{field}.content` must be a string or a list of parts.", f"{field}.content")
    for name in ("refusal", *_REASONING_NAMES):
        if not isinstance(message.get(name, ""), str):
            raise InvalidRequestError(f"`{field}.{name}` must be a string.", f"{field}.{name}")
    if refusal := message.pop("refusal", None):
        message["content"] = joined_content([message["content"], refusal], "\n")
    # Clients and templates use any of these names.
    if given := [message[name] for name in _REASONING_NAMES if name in message] + thoughts:
        message["reasoning"] = message["reasoning_content"] = "\n".join(dict.fromkeys(filter(None, given)))
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise InvalidRequestError(f"`{field}.tool_calls` must be a list.", f"{field}.tool_calls")
    if calls:
        message["tool_calls"] = [_read_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _read_call(call: Any, field: str) -> dict[str, Any]:
    """Clients send the arguments as JSON text, and templates expect an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"`{field}.function` must be an object with `name` and `arguments`.", field)
    field += ".function.arguments"
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = _read_arguments(arguments.strip() or "{}")
    if not isinstance(arguments, dict | None):
        raise InvalidRequestError(f"`{field}` must hold a JSON object.", field)
    call_id = call.get("id") if isinstance(call.get("id"), str) else _DEFAULT_CALL_ID
    return {"type": "function", **call, "id": call_id, "function": {**function, "arguments": arguments or {}}}


def _read_arguments(text: str) -> dict[str, Any] | None:
    """A model's own call must be able to come back, even if the length limit cut it off or the model got it wrong."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text)
        # An escape may spell half of a surrogate pair, which no prompt can hold.
        json.dumps(arguments, ensure_ascii=False).encode()
        if isinstance(arguments, dict | None):
            return arguments
    # As on Anthropic's route, the model sees what it wrote, and that it was no JSON object.
    return {"INVALID_JSON": text}


def _read_thought(part: dict[str, Any], field: str) -> str:
    """A redacted one has no text, and Mistral's clients send a list of text parts."""
    text = part.get("thinking") or part.get("text") or ""
    if isinstance(text, list):
        return "".join(_read_part(piece, f"{field}.thinking[{index}]")["text"] for index, piece in enumerate(text))
    if not isinstance(text, str):
        raise InvalidRequestError(f"`{field}` must hold its reasoning as a string.", field)
    return text


def _read_part(part: object, field: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type") == "refusal":
        part = {"type": "text", "text": part.get("refusal")}
    if not isinstance(part, dict) or part.get("type") not in ("text", "image") or not isinstance(part.get("text"), str):
        raise InvalidRequestError(
            f'`{field}` must be a part of the type "text", with a `text`, or "image_url". Octavo reads only text '
            "and images.",
            field,
        )
    return part
