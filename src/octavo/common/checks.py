"""Checks of one field each. They return the value in its plain type, or raise an error that names the field."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from octavo.common.suggestions import did_you_mean
from octavo.errors import InvalidRequestError

INT32_MAX = 2**31 - 1


def refusal(name: str, expected: str, value: object) -> InvalidRequestError:
    # Python refuses to print an integer of thousands of digits.
    try:
        shown = reprlib.repr(value)
    except ValueError:
        shown = "a huge number"
    return InvalidRequestError(f"{name} must be {expected}, but is {shown}.", name)


def integer(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise refusal(name, "an integer", value)
    if int(value) < lowest:
        raise refusal(name, f"at least {lowest}", value)
    if int(value) > highest:
        raise refusal(name, f"at most {highest}", value)
    return int(value)


def finite(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= 1e38:  # type: ignore[operator]
        return float(value)
    raise refusal(name, "a finite number", value)


def number(name: str, value: object, lowest: float, highest: float) -> float:
    result = finite(name, value)
    if not lowest <= result <= highest:
        raise refusal(name, f"from {lowest} to {highest}", value)
    return result


def positive(name: str, value: object, highest: float) -> float:
    result = finite(name, value)
    if not 0 < result <= highest:
        raise refusal(name, "above 0" if highest == math.inf else f"above 0 and at most {highest}", value)
    return result


def items(name: str, value: object, expected: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refusal(name, expected, value)
    return list(value)


def token_ids(name: str, value: object) -> list[int]:
    return [integer(name, token_id, 0, INT32_MAX) for token_id in items(name, value, "a list of token ids")]


def strings(name: str, value: object, expected: str = "a list of strings, none of them empty") -> list[str]:
    texts = items(name, value, expected)
    for text in texts:
        if not isinstance(text, str) or not text:
            raise refusal(name, expected, text)
    return texts


def flags(owner: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(owner, name), bool):
            raise refusal(name, "true or false", getattr(owner, name))


def options(name: str, value: object, known: Collection[str]) -> dict[str, Any]:
    """A dict with only `known` keys. Keys whose value is None are left out."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"{name} must be a dict, not {type(value).__name__}.", name)
    given = {key: item for key, item in value.items() if item is not None}
    for key in given:
        if key not in known:
            raise InvalidRequestError(
                f"Octavo does not support {key!r} in {name}.{did_you_mean(str(key), known)}", name
            )
    return given
