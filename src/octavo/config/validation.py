"""Checks a dataclass's fields against their annotations."""

from __future__ import annotations

import dataclasses
import reprlib
import types
import typing
from numbers import Integral, Real
from typing import Any, Literal

from octavo.errors import ConfigurationError

_NAMES = {
    int: "an integer",
    float: "a number",
    str: "a string",
    bool: "True or False",
    dict: "a dict",
    list: "a list",
    types.NoneType: "None",
}
_ACCEPTED: dict[type, type] = {int: Integral, float: Real}


def check_fields(instance: Any) -> None:
    """A field's metadata may also give the `minimum` of a number."""
    hints = typing.get_type_hints(type(instance))
    for field in dataclasses.fields(instance):
        value, minimum = getattr(instance, field.name), field.metadata.get("minimum")
        kinds = _alternatives(hints[field.name])
        if not any(_matches(value, kind) for kind in kinds):
            expected = " or ".join(_describe(kind) for kind in kinds)
            shown = reprlib.repr(value) if field.repr else f"of type {type(value).__name__}"
            raise ConfigurationError(f"{field.name} must be {expected}, but is {shown}.")
        if minimum is not None and value is not None and not value >= minimum:
            raise ConfigurationError(f"{field.name} must be at least {minimum}, but is {value}.")


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _matches(value: object, kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return value in typing.get_args(kind)
    return isinstance(value, _ACCEPTED.get(origin, origin)) and isinstance(value, bool) == (origin is bool)


def _describe(kind: Any) -> str:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return "one of " + ", ".join(map(repr, typing.get_args(kind)))
    return _NAMES.get(origin, f"a {origin.__name__}")
