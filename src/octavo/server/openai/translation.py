"""What the other protocols share as they turn a request into a chat, and a call into their own form."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from pydantic_core import from_json

from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.http.fields import Label, SharedSampling
from octavo.server.openai.bodies import ChatBody
from octavo.server.openai.constraints import ConstraintFields
from octavo.text.parsers.tool_schemas import check_schema_key
from octavo.text.templates.conversation import without

_T = TypeVar("_T")
_CALL_FIELDS = ("stream", "priority", "cache_salt", "mm_processor_kwargs")
_KIND_NAMES: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    list: "a list",
    dict: "an object",
}
# The key under which a message or a part keeps its place in the request.
_PATH = "path"


class TranslatedBody(SharedSampling, ConstraintFields):
    # The protocol's fields that Octavo lacks, each with a remedy. An empty or false value asks for nothing.
    refused: ClassVar[Mapping[str, str]]
    without_effect: ClassVar[frozenset[str]]

    model: str | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: Label | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def check_other_fields(self) -> None:
        others = self.model_extra or {}
        for name in list(others):
            if name in self.without_effect:
                del others[name]
            elif name in self.refused:
                if others.pop(name):
                    raise InvalidRequestError(f"Octavo does not support `{name}`. {self.refused[name]}", name)
            elif name in ChatBody.model_fields:
                raise InvalidRequestError(f"`{name}` is a field of /v1/chat/completions, and not of this route.", name)
        super().check_other_fields()

    def call_fields(
        self,
        *,
        sampling: Mapping[str, Any],
        constraint: tuple[str, StructuredOutputsParams] | None,
        thinks: bool | None = None,
        field_names: Mapping[str, str],
    ) -> dict[str, Any]:
        """Fields of `ChatCall`, from the protocol's own settings and those that it shares."""
        settings = {**{name: getattr(self, name) for name in SharedSampling.model_fields}, **sampling}
        names = dict(field_names)
        extra_constraint = self.constraint()
        if constraint and extra_constraint:
            raise InvalidRequestError(
                f"`{constraint[0]}` and `{extra_constraint[0]}` each constrain the output. Use one.", constraint[0]
            )
        if constraint := constraint or extra_constraint:
            names["structured_outputs"] = constraint[0]
            settings["structured_outputs"] = replace(constraint[1], **self.open_objects())
        variables = {} if thinks is None else {"enable_thinking": thinks}
        return {
            **{name: getattr(self, name) for name in _CALL_FIELDS},
            "sampling": {name: value for name, value in settings.items() if value is not None},
            "add_special_tokens": False,
            "template_variables": {**variables, **(self.chat_template_kwargs or {})},
            "field_names": names,
        }


@dataclass(frozen=True)
class Node:
    """A JSON object in a request. It knows its path, so that an error can name the exact field."""

    values: Mapping[str, Any]
    path: str

    def get(self, key: str, kind: type[_T]) -> _T | None:
        return None if self.values.get(key) is None else self.need(key, kind)

    def need(self, key: str, kind: type[_T]) -> _T:
        value = self.values.get(key)
        if not isinstance(value, kind):
            raise InvalidRequestError(f"`{self.path}.{key}` must be {_KIND_NAMES[kind]}.", f"{self.path}.{key}")
        return value

    def child(self, key: str) -> Node:
        return Node(self.need(key, dict), f"{self.path}.{key}")

    def children(self, key: str, text_type: str | None = None) -> Iterator[Node]:
        return nodes(self.values.get(key), f"{self.path}.{key}", text_type)

    def refusal(self, key: str, remedy: str) -> InvalidRequestError:
        field = f"{self.path}.{key}"
        return InvalidRequestError(
            f"Octavo does not support {reprlib.repr(self.values.get(key))} as `{field}`. {remedy}", field
        )


def nodes(value: object, path: str, text_type: str | None = None) -> Iterator[Node]:
    """The objects of a list. With `text_type`, a string stands for one text part of that type."""
    if text_type is not None and isinstance(value, str):
        value = [{"type": text_type, "text": value}]
    if not isinstance(value, list):
        raise InvalidRequestError(f"`{path}` must be {'a string or ' if text_type else ''}a list.", path)
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise InvalidRequestError(f"`{path}[{index}]` must be an object.", f"{path}[{index}]")
        yield Node(item, f"{path}[{index}]")


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None, path: str | None = None) -> dict[str, Any]:
    """`path` is its place in the request, for `Conversation.paths`."""
    part = {"type": "image_url", "image_url": {"url": url, **({"detail": detail} if detail else {})}}
    return part if path is None else {**part, _PATH: path}


def file_part(name: str | None, path: str | None = None) -> dict[str, Any]:
    """Anything else that is attached. In a tool's result the model is told its name, and elsewhere it is refused."""
    part = {"type": "file", "file": {"filename": name}}
    return part if path is None else {**part, _PATH: path}


def function_tool(tool: Node, schema_key: str) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.need("name", str)}
    if (description := tool.get("description", str)) is not None:
        function["description"] = description
    check_schema_key(tool.values, schema_key, tool.path)
    function["parameters"] = tool.get(schema_key, dict) or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def arguments_object(text: str, *, is_unfinished: bool = False) -> dict[str, Any]:
    """A call's arguments. Anything but an object is wrapped as Anthropic advises, and fails the tool's schema."""
    with suppress(ValueError):
        value = from_json(text or "{}", allow_partial=is_unfinished)
        # A number such as 1e999 reads as infinity, which JSON cannot hold.
        json.dumps(value, allow_nan=False)
        if isinstance(value, dict):
            return value
    return {"INVALID_JSON": text}


class Conversation:
    """Builds chat messages in the shape that templates expect: one message for each turn."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        # The path in the request of whatever is being added.
        self.origin: str | None = None

    def add_parts(self, role: str, parts: list[dict[str, Any]]) -> None:
        if parts:
            self._turn(role)["content"] += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[dict[str, Any]]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts, _PATH: self.origin})

    def messages(self) -> list[dict[str, Any]]:
        messages = [{**without(message, _PATH), "content": _simplest(message["content"])} for message in self._messages]
        for message in messages:
            if "reasoning" in message:
                message["reasoning"] = "".join(message["reasoning"])
        return messages

    def paths(self) -> dict[str, str]:
        """For `field_names`: where in the request each message and attachment came from."""
        paths = {}
        for index, message in enumerate(self._messages):
            parts = {f".content[{position}]": part for position, part in enumerate(message["content"])}
            for suffix, item in {"": message, **parts}.items():
                if path := item.get(_PATH):
                    paths[f"messages[{index}]{suffix}"] = path
        return paths

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": [], _PATH: self.origin})
        return self._messages[-1]


def _simplest(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Many templates that read parts from the user still want a string from the other roles."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return [without(part, _PATH) for part in parts]
