"""What may become of one of vLLM's arguments that is not Octavo's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class OldName:
    """With `rename` it works, with `note` it is accepted and has no effect, and with `refusal` it is refused."""

    # From its value to the arguments that say the same.
    rename: Callable[[Any], dict[str, Any]] | None = None
    note: str = ""
    refusal: str = ""
    # Values that ask for what Octavo does anyway. They pass in silence, as None does.
    neutral: tuple[Any, ...] = ()
    # False for a switch.
    takes_value: bool = True
    takes_many: bool = False
    is_server_only: bool = False
    aliases: tuple[str, ...] = ()


def each(entry: OldName, values: str = "", switches: str = "", **neutral: Any) -> dict[str, OldName]:
    """An entry for several names: those that take a value, switches that are off, and those with neutral values."""
    entries = dict.fromkeys(values.split(), entry)
    entries |= dict.fromkeys(switches.split(), replace(entry, takes_value=False, neutral=(False,)))
    for name, value in neutral.items():
        accepted = value if isinstance(value, tuple) else (value,)
        entries[name] = replace(entry, neutral=accepted, takes_value=not isinstance(value, bool))
    return entries
