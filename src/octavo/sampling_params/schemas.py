"""Reads a JSON schema as its author meant it.

JSON Schema ignores the keys that it does not know, so nearly any object is a valid schema that demands nothing.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from octavo.common.suggestions import misspelt

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
# Under these keywords the keys are the user's names.
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS)
_APPLICATORS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
)
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ASSERTIONS = (
    *("type", "enum", "const", "required", "dependentRequired", "minProperties", "maxProperties", "$ref"),
    *(*BOUNDS, "minLength", "maxLength"),
    *("pattern", "format", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "$dynamicRef"),
)
DEMANDS = frozenset({*SCHEMA_MAPS, *_APPLICATORS, *_ASSERTIONS}.difference(DEFINITIONS))
_KEYWORDS = DEMANDS | {
    *(*DEFINITIONS, "$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "title"),
    *("description", "default", "examples", "deprecated", "readOnly", "writeOnly", "contentEncoding"),
    *("contentMediaType", "contentSchema", "example", "nullable", "discriminator"),
}
# `note` is not a misspelling of `not`, nor `when` of `then`.
_WORTH_SUGGESTING = sorted(DEMANDS - {"if", "then", "else", "not"})
# Pydantic leaves these untranslated on a union, and after a validator.
_PYDANTIC_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_MAX_COMPARED_KEYS = 1024

# The keys under which the protocols' formats and tools hold a schema, and the types that those have.
_HOLDERS = ("schema", "json_schema", "response_format", "function", "parameters", "input_schema", "inputSchema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "custom")


def unwrapped(schema: Schema) -> Schema:
    """The schema within a `response_format`, a tool's definition or a part of one. A bare schema is left as it is.

    The bounds that pydantic writes under its own names get their keywords, in place.
    """
    while schema.get("type") in _WRAPPER_TYPES and DEMANDS.intersection(schema) <= {"type"}:
        held = [schema[key] for key in _HOLDERS if isinstance(schema.get(key), dict)]
        # With schemas beside it, it is one of several properties.
        if len(held) != 1 or sum(isinstance(value, dict) for value in schema.values()) > 1:
            break
        schema = held[0]
    for node in walk(schema):
        for name in _PYDANTIC_BOUNDS.keys() & node.keys():
            if type(node[name]) in (int, float):
                node.setdefault(_PYDANTIC_BOUNDS[name], node.pop(name))
    return schema


def find_mistake(schema: Schema) -> str | None:
    """Why a part of the schema that was meant to constrain would be ignored, with the remedy."""
    strangers = ((node, key) for node in walk(schema) for key in node if key not in _KEYWORDS and key[:2] != "x-")
    for node, key in islice(strangers, _MAX_COMPARED_KEYS):
        shown, demands = reprlib.repr(key), {keyword for keyword in DEMANDS if keyword in node}
        if (keyword := misspelt(key, _WORTH_SUGGESTING)) and keyword not in node:
            return (
                f"It has the key {shown}, which is no keyword of JSON Schema and would be ignored. Did you mean "
                f"{keyword}? Start a key of your own with `x-`."
            )
        is_shapeless = demands <= {"type", "required", "additionalProperties"}
        # Pydantic writes a field of any type as a title and its extras.
        is_shapeless &= node is schema or bool(demands) or "title" not in node
        if is_shapeless and node.get("type") in (*_WRAPPER_TYPES, "object") and _holds_schema(node[key]):
            return (
                f"It has a schema under {shown}, which is no keyword of JSON Schema and would be ignored. "
                "Put a property under `properties`, and give any other schema bare."
            )
        if node is schema and not demands:
            return (
                f"It is no JSON schema: {shown} is no keyword, and nothing in it limits the output. Write it as "
                '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}.'
            )
    return None


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas directly within it, each with its keyword."""
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            entries = list(value.values())
        elif keyword in _APPLICATORS:
            entries = value if isinstance(value, list) else [value]
        else:
            continue
        yield from ((keyword, entry) for entry in entries if isinstance(entry, dict))


def walk(schema: Schema) -> Iterator[Schema]:
    """The schema, and all within it at any depth."""
    pending = [schema]
    while pending:
        yield (node := pending.pop())
        pending += (entry for _, entry in subschemas(node))


def _holds_schema(value: object) -> bool:
    """Whether it is a schema, or a mapping of names to schemas."""
    kinds = ("object", "array", "string", "number", "integer", "boolean")
    return isinstance(value, dict) and any(
        isinstance(entry, dict) and (entry.get("type") in kinds or "properties" in entry or "$ref" in entry)
        for entry in (value, *value.values())
    )
