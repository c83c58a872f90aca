"""Checks a conversation in OpenAI's format, and copies it into plain data for a chat template."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.errors import InvalidRequestError

Message = dict[str, Any]


def plain_data(value: object, field: str) -> Any:
    """A copy made of JSON's types alone, so that a template can call no method of the caller's objects."""
    try:
        return json.loads(json.dumps(value, default=_as_mapping))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"`{field}` must be JSON data: {error}", field) from error


def _as_mapping(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        # Such as a reply of the `openai` client, put back into the conversation.
        return value.model_dump()
    raise TypeError(f"it holds a {type(value).__name__}.")


def read_messages(messages: Sequence[Any]) -> list[Message]:
    """Every message that is returned has a role, and content that is a string or a list of parts.

    Each part has a `text`. That of an image is its placeholder, which the caller has put there.
    """
    conversation = plain_data(messages, "messages")
    if not isinstance(conversation, list) or not conversation:
        raise InvalidRequestError("`messages` must be a list of at least one message.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(conversation)]


def with_content_format(messages: list[Message], content_format: str) -> list[Message]:
    """`string` joins parts with newlines, `openai` makes a string one part, and `either` changes nothing."""
    for message in messages:
        content = message["content"]
        if content_format == "string" and isinstance(content, list):
            message["content"] = "\n".join(part["text"] for part in content)
        elif content_format == "openai" and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
    return messages


def _read_message(message: object, field: str) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequestError(f"`{field}` must be an object with `role` and `content`.", field)
    # Templates ask whether a key is present, and would print a null as "None".
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequestError(f'`{field}.role` must be a string, such as "user".', f"{field}.role")
    if message["role"] == "assistant":
        message.setdefault("content", "")
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [_read_part(part, f"{field}.content[{index}]") for index, part in enumerate(content)]
    elif not isinstance(content, str):
        raise InvalidRequestError(f"`{field}.content` must be a string or a list of parts.", f"{field}.content")
    # Clients and templates use either name.
    for name, other in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        if name in message:
            if not isinstance(message[name], str):
                raise InvalidRequestError(f"`{field}.{name}` must be a string.", f"{field}.{name}")
            message.setdefault(other, message[name])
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
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(
                f"`{field}` is not valid JSON: {error}. Repair it, or leave the call out.", field
            ) from error
    if not isinstance(arguments, dict | None):
        raise InvalidRequestError(f"`{field}` must hold a JSON object.", field)
    return {"type": "function", **call, "function": {**function, "arguments": arguments or {}}}


def _read_part(part: object, field: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or part.get("type") not in ("text", "image") or not isinstance(part.get("text"), str):
        raise InvalidRequestError(
            f'`{field}` must be a part of the type "text", with a `text`, or "image_url". Octavo reads only text '
            "and images.",
            field,
        )
    return part
