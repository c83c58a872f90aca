"""Reads untrusted JSON. It is measured before it is parsed, and other threads can run while a long text is parsed."""

from __future__ import annotations

import json
import math
import reprlib
from typing import Any

from octavo.errors import InvalidRequestError
from octavo.server.errors import MalformedBodyError
from octavo.server.http.json_shape import Shape, measure

NOT_AN_OBJECT = "The body must be a JSON object, sent with `Content-Type: application/json`."

_LONG_BYTES = 2**16
# Python's own limit, which some releases lack: the time to read an integer is quadratic.
_MAX_DIGITS = 4300


def check_shape(content: bytes | bytearray, most: Shape) -> Shape:
    shape = measure(content, most)
    if shape.depth > most.depth:
        raise InvalidRequestError(
            f"The body's lists and objects nest more than {most.depth} deep. Flatten them, or raise --max-json-depth."
        )
    if shape.value_count > most.value_count:
        raise InvalidRequestError(
            f"The body holds more than {most.value_count} values. Eight integers count as one, and so do eight commas "
            "or opening brackets in strings. Send less at once, or raise --max-json-values."
        )
    return shape


def parse_object(content: bytes | bytearray) -> dict[str, Any]:
    """Check the shape first."""
    has_infinity = False

    def read_float(text: str) -> float:
        nonlocal has_infinity
        number = float(text)
        has_infinity = has_infinity or not math.isfinite(number)
        return number

    hooks: dict[str, Any] = {"parse_float": read_float, "parse_constant": read_float}
    if len(content) > _LONG_BYTES:
        # The parser can give up the GIL only while it calls Python.
        hooks |= {"parse_int": _read_integer, "object_hook": lambda value: value}
    try:
        body = json.loads(str(content, "utf-8-sig"), **hooks) if content else None
    except UnicodeDecodeError as error:
        raise MalformedBodyError(f"The body is not UTF-8 text, at byte {error.start}.") from None
    except json.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not valid JSON, at character {error.pos}: {error.msg}.") from None
    except ValueError:
        raise MalformedBodyError(f"The body holds an integer of more than {_MAX_DIGITS} digits.") from None
    if not isinstance(body, dict):
        raise MalformedBodyError(NOT_AN_OBJECT)
    if has_infinity:
        for name, value in body.items():
            # Python's clients ban a token with -Infinity, and `SamplingParams` knows that.
            if name != "logit_bias" and not _is_finite(value):
                raise InvalidRequestError(
                    f"{reprlib.repr(name)} holds NaN or an infinite number, which JSON lacks.", name
                )
    return body


def _read_integer(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError
    return int(text)


def _is_finite(value: object) -> bool:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list):
            waiting += item.values() if isinstance(item, dict) else item
        elif isinstance(item, float) and not math.isfinite(item):
            return False
    return True
