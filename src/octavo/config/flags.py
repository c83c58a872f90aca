"""Makes a flag of each field of a dataclass, and of each of vLLM's old names."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import types
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from octavo.compat.engine_args import OLD_NAMES

_SIZE_FIELD_ENDINGS = ("_len", "_tokens", "_bytes")
_FLAG_NAME = re.compile(r"^--[\w-]+(?==|$)")
_COUNT = re.compile(r"(\w+)\s*=\s*(\d+)")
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
    """JSON, or vLLM's older `image=2,video=0`."""
    matches = [_COUNT.fullmatch(item.strip()) for item in text.split(",")]
    counts = {match[1].lower(): int(match[2]) for match in matches if match}
    return counts if all(matches) else _parse_json_object(text)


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


def add_field_flags(parser: argparse.ArgumentParser, arguments_class: type[Any], title: str) -> None:
    """A flag that is not given sets nothing. A field's metadata holds its `help`, and may hold `aliases`."""
    group = parser.add_argument_group(title)
    annotations = get_type_hints(arguments_class)
    for field in dataclasses.fields(arguments_class):
        if not field.init:
            continue
        description = field.metadata.get("help", "")
        if field.default not in (None, dataclasses.MISSING):
            shown = ("off", "on")[field.default] if isinstance(field.default, bool) else field.default
            description += f" Default: {shown}."
        group.add_argument(
            "--" + field.name.replace("_", "-"),
            # An earlier group keeps its alias, as `octavo chat` keeps -q.
            *(alias for alias in field.metadata.get("aliases", ()) if alias not in parser._option_string_actions),
            default=argparse.SUPPRESS,
            help=description.replace("%", "%%"),
            **_reading(field.name, annotations[field.name]),
        )


def parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"takes true, false or no value, not {text!r}. Put the model before it.")
    return text.lower() == "true"


def add_old_flags(parser: argparse.ArgumentParser, *, is_server: bool) -> list[str]:
    """Hidden flags for the old names that the parser lacks, so add them last. Returns those names."""
    added = []
    for name, entry in OLD_NAMES.items():
        if entry.is_server_only and not is_server:
            continue
        reading: dict[str, Any] = {"type": parse_json_or_text, "nargs": "+" if entry.takes_many else None}
        if not entry.takes_value:
            # Old versions also took `--switch False`.
            reading = {"type": _parse_switch, "nargs": "?", "const": True}
        flag = name.replace("_", "-")
        hidden: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        with contextlib.suppress(argparse.ArgumentError):
            parser.add_argument(f"--{flag}", *entry.aliases, **hidden, **reading)
            added.append(name)
            if not entry.takes_value:
                parser.add_argument(f"--no-{flag}", action="store_false", **hidden)
    return added


def with_dashes(arguments: Iterable[str]) -> list[str]:
    """The command line with dashes for the underscores in its flags' names."""
    return [_FLAG_NAME.sub(lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]
