"""Makes a flag of each field of a dataclass."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import types
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from octavo.common.plain_data import parse_json_or_text
from octavo.compat.flags import parse_old_counts

_SIZE_FIELD_ENDINGS = ("_len", "_tokens", "_bytes", "memory_limit")
_FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)


def parse_size(text: str) -> int:
    """As vLLM reads sizes: k, m, g and t are powers of 1000, and K, M, G and T powers of 1024."""
    if match := _SIZE.fullmatch(text.strip()):
        number, unit = match.groups()
        return int(Decimal(number) * (1000 if unit.islower() else 1024) ** ("kmgt".index(unit.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size. Write it as 4000, 4k (4000), 4K (4096) or 2G."
        ) from None


def _parse_size_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else parse_size(text)


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'{text!r} must be a JSON object, such as {{"key": 1}}.')
    return value


def _parse_counts(text: str) -> dict[str, Any]:
    return parse_old_counts(text) or _parse_json_object(text)


class _ExtendList(argparse.Action):
    """Takes the words after each use of the flag, or a JSON list of strings."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if len(values) == 1 and re.match(r'\[\s*["\]]', str(values[0])):
            values = parse_json_or_text(values[0])
            if not isinstance(values, list):
                raise argparse.ArgumentError(self, "this is not a valid JSON list.")
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *values])


def _reading(name: str, annotation: Any) -> dict[str, Any]:
    """The keywords of `add_argument` that read a value of this type."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    members = get_args(annotation) if is_union else (annotation,)
    kinds = [member for member in members if member is not types.NoneType]
    if kinds == [bool]:
        return {"action": argparse.BooleanOptionalAction}
    if bool in kinds:
        # Given with no value, the flag means true.
        return {
            **_reading(name, next(kind for kind in kinds if kind is not bool)),
            "nargs": "?",
            "const": True,
        }
    if all(get_origin(kind) is Literal for kind in kinds):
        choices = [choice for kind in kinds for choice in get_args(kind)]
        return {"choices": choices, "type": str.lower if str(choices).islower() else type(choices[0])}
    for kind in kinds:
        if (get_origin(kind) or kind) is dict:
            return {"type": _parse_counts if name.startswith("limit_") else _parse_json_object, "metavar": "JSON"}
        if get_origin(kind) is list:
            return {**_reading(name, get_args(kind)[0]), "nargs": "+", "action": _ExtendList}
    if kinds == [int] and name.endswith(_SIZE_FIELD_ENDINGS):
        return {"type": _parse_size_or_auto if is_union else parse_size, "metavar": "SIZE"}
    scalars: tuple[tuple[Callable[[str], Any], str], ...] = ((str, "TEXT"), (float, "NUMBER"), (int, "N"))
    for scalar, metavar in scalars:
        if scalar in kinds:
            return {"type": scalar, "metavar": metavar}
    raise TypeError(f"No flag can read the field {name} of type {annotation}.")


def add_field_flags(parser: argparse.ArgumentParser, arguments_class: type[Any], title: str) -> list[argparse.Action]:
    """A flag that is not given sets nothing. A field's metadata holds its `help`, and may hold `aliases`."""
    group = parser.add_argument_group(title)
    annotations = get_type_hints(arguments_class)
    actions = []
    for field in dataclasses.fields(arguments_class):
        if not field.init:
            continue
        description = field.metadata.get("help", "")
        if field.default not in (None, dataclasses.MISSING):
            shown = ("off", "on")[field.default] if isinstance(field.default, bool) else field.default
            description += f" Default: {shown}."
        flag = "--" + field.name.replace("_", "-")
        reading = _reading(field.name, annotations[field.name])
        reading |= {"default": argparse.SUPPRESS, "help": description.replace("%", "%%")}
        try:
            actions.append(group.add_argument(flag, *field.metadata.get("aliases", ()), **reading))
        except argparse.ArgumentError:
            # An earlier group keeps its alias, as `octavo chat` keeps -q.
            actions.append(group.add_argument(flag, **reading))
    return actions


def with_dashes(arguments: Iterable[str]) -> list[str]:
    """The command line with dashes for the underscores in its flags' names."""
    return [_FLAG_NAME.sub(lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]
