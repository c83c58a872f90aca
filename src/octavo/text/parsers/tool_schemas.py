"""Checks a request's tools, and writes the JSON schemas of their calls."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from octavo.common.plain_data import plain_data
from octavo.common.suggestions import misspelt
from octavo.errors import InvalidRequestError
from octavo.sampling_params.closed_objects import closed
from octavo.sampling_params.schemas import SCHEMA_MAPS, Schema, find_mistake, unwrapped

# Under these keywords the values are data.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_MAX_COMPARED_KEYS = 8


def read_tools(tools: object) -> dict[str, Schema]:
    """The schema of each tool's parameters, by the tool's name."""
    listed = [] if tools is None else plain_data(tools, "tools")
    if not isinstance(listed, list):
        raise _must_be("tools", "a list")
    schemas: dict[str, Schema] = {}
    for index, tool in enumerate(listed):
        field = f"tools[{index}]"
        if not isinstance(tool, dict):
            raise _must_be(field, "an object with `type` and `function`")
        if tool.get("type", "function") != "function":
            raise _must_be(f"{field}.type", '"function", the only kind of tool that Octavo has')
        field += ".function"
        if not isinstance(function := tool.get("function"), dict):
            raise _must_be(field, "an object with `name` and `parameters`")
        if not isinstance(name := function.get("name"), str) or not name or not name.isprintable():
            raise _must_be(f"{field}.name", "a string of printable characters, not empty")
        if name in schemas:
            raise _must_be(f"{field}.name", f"unique, and an earlier tool is also named {name!r}")
        if not isinstance(function.get("description"), str | None):
            raise _must_be(f"{field}.description", "a string")
        check_schema_key(function, "parameters", field)
        schemas[name] = _read_parameters(function.get("parameters"), f"{field}.parameters")
    return schemas


def check_schema_key(tool: Mapping[str, Any], schema_key: str, field: str) -> None:
    """Refuses a tool that has its schema under a misspelt key, or under that of another protocol."""
    if tool.get(schema_key) is None:
        for key in islice((key for key in tool if tool[key] is not None), _MAX_COMPARED_KEYS):
            if misspelt(key, ("parameters", "input_schema")):
                raise _must_be(f"{field}.{key}", f"named `{schema_key}`, or the tool would have no parameters")


def call_schema(schemas: Mapping[str, Schema], *, allows_several: bool) -> Schema:
    """The schema of one `{"name": ..., "arguments": ...}` object, or of a list of them."""
    definitions, calls = {}, []
    for index, (name, parameters) in enumerate(schemas.items()):
        # Each tool keeps its own definitions, since two tools may use one name for different things.
        key = f"tool_{index}"
        if mistake := find_mistake(parameters):
            raise InvalidRequestError(f"The schema of the tool {name!r} cannot be enforced: {mistake}", "tools")
        try:
            definitions[key] = _definition(parameters, key)
        except RecursionError:
            raise InvalidRequestError(f"The parameters of the tool {name!r} are nested too deeply.", "tools") from None
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    call = calls[0] if len(calls) == 1 else {"anyOf": calls}
    return {**({"type": "array", "items": call, "minItems": 1} if allows_several else call), "$defs": definitions}


def arguments_schema(parameters: Schema) -> Schema:
    """The schema of one tool's arguments."""
    try:
        return {"$ref": "#/$defs/tool", "$defs": {"tool": _definition(parameters, "tool")}}
    except RecursionError:
        return {"type": "object"}


def _must_be(field: str, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{field}` must be {expected}.", field)


def _read_parameters(parameters: object, field: str) -> Schema:
    if isinstance(parameters, dict) and (inner := unwrapped(parameters)).get("type", "object") == "object":
        parameters = inner
    if parameters is None or parameters == {}:
        return {"properties": {}}
    if not isinstance(parameters, dict):
        raise _must_be(field, "a JSON schema, as an object")
    kind = parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise _must_be(f"{field}.type", '"object", since arguments have names')
    if not isinstance(parameters.get("properties"), dict | None):
        raise _must_be(f"{field}.properties", "an object")
    required = parameters.get("required") or []
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise _must_be(f"{field}.required", "a list of names")
    return {key: value for key, value in parameters.items() if value is not None}


def _definition(parameters: Schema, key: str) -> Schema:
    """The schema to put at `#/$defs/<key>`. Unlisted arguments are forbidden, unless the schema mentions them."""
    schema = {keyword: value for keyword, value in closed(parameters).items() if keyword not in ("$id", "$schema")}
    return dict(_moved(schema | {"type": "object"}, key, str(parameters.get("$id", "")).rstrip("#")))


def _moved(schema: Any, key: str, address: str) -> Any:
    """The schema, with its references to itself rewritten to point into `#/$defs/<key>`."""
    if isinstance(schema, list):
        return [_moved(entry, key, address) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    moved: Schema = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            document, _, pointer = value.partition("#")
            if document in ("", address):
                value = f"#/$defs/{key}{pointer}" if pointer[:1] in ("", "/") else f"#{key}_{pointer}"
        elif keyword == "$anchor":
            value = f"{key}_{value}"
        elif keyword in SCHEMA_MAPS and isinstance(value, dict):
            value = {name: _moved(entry, key, address) for name, entry in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            value = _moved(value, key, address)
        moved[keyword] = value
    return moved
