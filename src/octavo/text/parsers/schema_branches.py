"""Flattens a schema into the alternatives that a value has, each of one type."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from octavo.sampling_params.closed_objects import References
from octavo.sampling_params.schemas import DEMANDS, Schema

TYPES = ("string", "number", "boolean", "null", "array", "object")
# A branch has this key if it stands for demands that no one schema can state.
UNMERGED = "unmerged"
_COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "type", "enum", "const"})
_TYPE_NAMES = {
    **{name: name for name in (*TYPES, "integer")},
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "NoneType": "null",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_CHARACTERS_A_STEP = 200


class UnreadableSchema(Exception):
    """It refers to nothing, is malformed, or has too many alternatives."""


class StepLimit:
    """Unions multiply, so a small schema can stand for any amount of work. A step takes a few microseconds."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise UnreadableSchema


class Branches:
    """A branch has a `type`, perhaps a `const`, and the keywords for that type. The schemas within it are not flat."""

    def __init__(self, root: Schema, limit: StepLimit) -> None:
        self._references = References(root)
        self._limit = limit
        # By identity, so each schema is kept alive.
        self._known: dict[int, tuple[object, list[Schema]]] = {}

    def of(self, schema: object) -> list[Schema]:
        if id(schema) not in self._known:
            try:
                self._known[id(schema)] = schema, self._flatten(schema)
            except (RecursionError, TypeError, AttributeError):
                raise UnreadableSchema from None
        return self._known[id(schema)][1]

    def _counted(self, schema: object) -> list[Schema]:
        self._limit.spend(len(branches := self.of(schema)))
        return branches

    def _flatten(self, schema: object) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{"type": kind} for kind in TYPES]
        own = {keyword: value for keyword, value in schema.items() if keyword in DEMANDS and keyword not in _COMBINERS}
        kinds = [_TYPE_NAMES[name] for name in _listed(schema.get("type")) if name in _TYPE_NAMES]
        branches = [{**own, "type": kind} for kind in kinds or TYPES]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            branches = self._both(branches, [{"type": _TYPE_NAMES[type(v).__name__], "const": v} for v in values])
        if "$ref" in schema:
            if (target := self._references.follow(schema)) is None:
                raise UnreadableSchema
            branches = self._both(branches, self._counted(target))
        for part in schema.get("allOf", ()):
            branches = self._both(branches, self._counted(part))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = self._both(branches, [b for part in schema[keyword] for b in self._counted(part)])
        # OpenAPI's way to allow null.
        return [*branches, {"type": "null"}] if schema.get("nullable") is True else branches

    def _both(self, firsts: list[Schema], seconds: list[Schema]) -> list[Schema]:
        by_type = defaultdict(list)
        for first in firsts:
            by_type[_wider(first["type"])].append(first)
        self._limit.spend(len(firsts))
        branches = []
        for second in seconds:
            for first in by_type[_wider(second["type"])]:
                self._limit.spend(1 + len(repr((first, second))) // _CHARACTERS_A_STEP)
                branches.append(_merged(first, second))
        return list(filter(None, branches))


def _wider(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _merged(first: Schema, second: Schema) -> Schema | None:
    """None, if no value fits both."""
    merged = first | second | {"type": first["type"] if second["type"] == "number" else second["type"]}
    if merged["type"] == "integer" and merged.get("const", 0) % 1:
        return None
    for keyword in (first.keys() & second.keys()) - {"type"}:
        ours, theirs = first[keyword], second[keyword]
        if ours == theirs:
            continue
        if keyword == "const":
            return None
        if keyword == "properties":
            merged[keyword] = (
                ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            )
        elif keyword == "required":
            merged[keyword] = list(dict.fromkeys(ours + theirs))
        elif keyword == "items":
            merged[keyword] = {"allOf": [ours, theirs]}
        elif keyword.startswith(("min", "exclusiveMin")):
            merged[keyword] = max(ours, theirs)
        elif keyword.startswith(("max", "exclusiveMax")):
            merged[keyword] = min(ours, theirs)
        else:
            merged[UNMERGED] = True
    # What a schema says of other keys applies to those that only its partner lists.
    for side in (first, second):
        if "additionalProperties" in side and len(side.get("properties", ())) < len(merged.get("properties", ())):
            merged[UNMERGED] = True
    return merged
