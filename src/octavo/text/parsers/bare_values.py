"""Turns bare text into JSON, with the type that the tool's schema gives it."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property

from octavo.sampling_params.schemas import Schema
from octavo.text.parsers.cursor import Sink
from octavo.text.parsers.literals import as_json, quoted
from octavo.text.parsers.schema_branches import TYPES, Branches, StepLimit, UnreadableSchema

ANY_VALUE: list[Schema] = [{"type": kind} for kind in TYPES]
# For one tool. This may run on the event loop.
_MAX_STEPS = 20_000
_SCALAR = re.compile(r"[\w.+-]{0,64}")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_TYPES_BY_START = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class ParameterTypes:
    """What one tool's parameters may be."""

    def __init__(self, parameters: Schema) -> None:
        self._parameters = parameters

    def lists(self, key: str) -> bool:
        return bool(self._schemas(key))

    def of(self, key: str) -> list[Schema]:
        """The value's branches. A key of which the schema says nothing usable takes any value."""
        others = [branch["additionalProperties"] for branch in self._objects if "additionalProperties" in branch]
        with suppress(UnreadableSchema):
            if found := [branch for schema in self._schemas(key) or others for branch in self._branches.of(schema)]:
                return found
        return ANY_VALUE

    def _schemas(self, key: str) -> list[object]:
        listed = (branch.get("properties") for branch in self._objects)
        return [properties[key] for properties in listed if isinstance(properties, dict) and key in properties]

    @cached_property
    def _branches(self) -> Branches:
        return Branches(self._parameters, StepLimit(_MAX_STEPS))

    @cached_property
    def _objects(self) -> list[Schema]:
        try:
            return [branch for branch in self._branches.of(self._parameters) if branch["type"] == "object"]
        except UnreadableSchema:
            return [self._parameters]


class BareValue:
    """Text that can only be a string is passed on as it comes. Text that fits none of the types is a string too."""

    def __init__(self, branches: list[Schema], write: Sink) -> None:
        self._branches = branches
        self._types = {branch["type"] for branch in branches}
        self._write = write
        self._held: list[str] = []
        self._may_be_string = "string" in self._types
        self._is_string = False
        if self._types == {"string"}:
            self._begin_string()

    def add(self, text: str) -> None:
        if self._is_string:
            self._write(quoted(text)[1:-1])
            return
        self._held.append(text)
        if self._may_be_string and (start := "".join(self._held)):
            if start[0] in "{[" and _TYPES_BY_START[start[0]] in self._types:
                # Only its end can tell.
                self._may_be_string = False
            elif not _SCALAR.fullmatch(start):
                self._begin_string()

    def finish(self) -> None:
        text = "".join(self._held)
        self._write('"' if self._is_string else self._typed(text) or quoted(text))

    def _begin_string(self) -> None:
        self._is_string = True
        self._write(quoted("".join(self._held))[:-1])

    def _typed(self, text: str) -> str | None:
        if "string" not in self._types:
            value = _CONSTANTS.get(text.strip().lower()) or as_json(text.strip())
            is_stranger = value is None or (value[0] in '"{[' and _TYPES_BY_START[value[0]] not in self._types)
            return None if is_stranger else value
        if any(branch.get("const") == text for branch in self._branches) or (value := as_json(text)) is None:
            return None
        # Python reads more as a number than a template writes, such as `1_000` and `0x1f`.
        if (kind := _TYPES_BY_START.get(value[0])) is None:
            fits = "number" in self._types or ("integer" in self._types and value.lstrip("-").isdigit())
            return value if fits and value == text else None
        return value if kind in self._types else None
