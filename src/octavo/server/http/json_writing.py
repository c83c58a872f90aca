"""Writes JSON. The encoder holds the GIL, so a large value is given to it in pieces."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

ToJson: TypeAlias = Callable[[Any], str]

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
event_json: ToJson = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_body_json: ToJson = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, ensure_ascii=False, allow_nan=False
).encode

_ITEMS_AT_ONCE = 128
_BLOCK_CHARACTERS = 2**18


def large_event_json(value: Any) -> str:
    return "".join(_pieces(value, event_json))


def body_bytes(value: Any) -> bytes:
    return _encode(_body_json(value))


def large_body_blocks(value: Any) -> list[bytes]:
    """The same bytes as `body_bytes`."""
    blocks, pieces, length = [], [], 0
    for piece in _pieces(value, _body_json):
        pieces.append(piece)
        length += len(piece)
        if length >= _BLOCK_CHARACTERS:
            blocks.append(_encode("".join(pieces)))
            pieces, length = [], 0
    return [*blocks, _encode("".join(pieces))]


def _encode(text: str) -> bytes:
    # A lone surrogate, quoted from a request, becomes its JSON escape.
    return text.encode(errors="backslashreplace")


def _pieces(value: Any, to_json: ToJson, depth: int = 0) -> Iterator[str]:
    """A reply is long in two ways: it has many choices or vectors, and those have lists with an item a token."""
    if isinstance(value, dict) and value and depth <= 3:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _pieces(item, to_json, depth + 1)
        yield "}"
    elif isinstance(value, list) and value and depth == 1 and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from _pieces(item, to_json, depth + 1)
        yield "]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield to_json(value)
