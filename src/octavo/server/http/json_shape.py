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
_ALL_BUT_STARTS = bytes(byte for byte in range(256) if byte not in b"[{,")
_MANTISSA_ENDS = bytes.maketrans(b"123456789E", b"000000000e")


class Shape(NamedTuple):
    depth: int
    # Keys, strings, floats, lists and objects count one. The other values count an eighth, and so does each comma
    # or opening bracket in a string: a schema or a call's arguments may be JSON that is parsed later.
    value_count: int
    is_ascii: bool = True


def measure(content: bytes | bytearray, most: Shape | None = None) -> Shape:
    """Stops once either figure is past `most`. Of invalid JSON, it covers as much as a parser would read."""
    depth = deepest = quotes = containers = floats = separators = quoted_starts = value_count = 0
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
        commas = outside_strings.count(b",")
        separators += commas + outside_strings.count(b":")
        quoted_starts += len(piece.translate(None, _ALL_BUT_STARTS)) - commas - opened
        floats += max(outside_strings.count(b"."), outside_strings.translate(_MANTISSA_ENDS).count(b"0e"))
        # Whatever else follows a separator is taken for an integer.
        others = max(0, separators - quotes // 2 - floats)
        value_count = quotes // 2 + floats + containers + (others + quoted_starts) // 8
        if most is not None and (deepest > most.depth or value_count > most.value_count):
            break
    return Shape(deepest, value_count, is_ascii)
