"""vLLM's old flags, and the old forms of their values."""

from __future__ import annotations

import argparse
import contextlib
import re
from typing import Any

from octavo.common.plain_data import parse_json_or_text
from octavo.compat.engine_args import OLD_NAMES

_COUNT = re.compile(r"(\w+)\s*=\s*(\d+)")


def parse_old_counts(text: str) -> dict[str, int] | None:
    """Reads `image=2,video=0`. None if the text has another form."""
    matches = [_COUNT.fullmatch(item.strip()) for item in text.split(",")]
    return {match[1].lower(): int(match[2]) for match in matches if match} if all(matches) else None


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"takes true, false or no value, not {text!r}. Put the model before it.")
    return text.lower() == "true"


def add_old_flags(parser: argparse.ArgumentParser, *, is_server: bool) -> list[argparse.Action]:
    """Hidden flags for the old names that the parser lacks, so add them last."""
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
            added.append(parser.add_argument(f"--{flag}", *entry.aliases, **hidden, **reading))
            if not entry.takes_value:
                added.append(parser.add_argument(f"--no-{flag}", action="store_false", **hidden))
    return added


def add_script_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the old flags to a script's own parser. Each gets a value in the namespace, as it does in vLLM."""
    own = {name: parser.get_default(name) for name in OLD_NAMES}
    for name in {action.dest for action in add_old_flags(parser, is_server=False)}:
        parser.set_defaults(**{name: next(iter(OLD_NAMES[name].neutral), None) if own[name] is None else own[name]})
