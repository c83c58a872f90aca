"""Measures a JSON text without parsing it."""

from __future__ import annotations

from array import array
from itertools import accumulate
from typing import NamedTuple

# Each call into C works on one piece, and holds the GIL for a few milliseconds at most.
_PIECE_BYTES = 2**16
# As signed bytes: what each bracket adds to the depth.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")


class Shape(NamedTuple):
    depth: int
    # Keys, strings, lists and objects, and an eighth of the other values.
    value_count: int
    is_ascii: bool = True


def measure(content: bytes | bytearray, most: Shape | None = None) -> Shape:
    """Stops once either figure is past `most`. Of invalid JSON, it covers as much as a parser would read."""
    depth = deepest = quotes = containers = separators = value_count = 0
    is_escaped, is_ascii = False, True
    for start in range(0, len(content), _PIECE_BYTES):
        piece = bytes(content[start + is_escaped : start + _PIECE_BYTES])
        is_ascii = is_ascii and piece.isascii()
        if b"\\" in piece:
            is_ascii = is_ascii and content.find(b"\\u", start, start + _PIECE_BYTES + 1) < 0
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = piece.endswith(b"\\")
        parts = piece.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        steps = outside_strings.translate(_DEPTH_STEPS, _ALL_BUT_BRACKETS)
        deepest = max(deepest, max(accumulate(array("b", steps), initial=depth)))
        opened = steps.count(1)
        containers += opened
        depth += 2 * opened - len(steps)
        separators += outside_strings.count(b",") + outside_strings.count(b":")
        # Whatever follows a separator and is not a string counts as a number.
        value_count = quotes // 2 + containers + max(0, separators - quotes // 2) // 8
        if most is not None and (deepest > most.depth or value_count > most.value_count):
            break
    return Shape(deepest, value_count, is_ascii)
