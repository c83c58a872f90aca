"""Reads calls that are written as Python: `[name(key=literal, ...), ...]`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from octavo.text.parsers.call_format import NAME, CallWriter, Names
from octavo.text.parsers.cursor import Cursor, Reading, Sink
from octavo.text.parsers.json_calls import read_series, read_string
from octavo.text.parsers.literals import as_json, quoted

_SPACE = re.compile(r"\s*")
_IN_PYTHON = re.compile(r"""[^"'{}\[\](),]*""")


def _python_value(cursor: Cursor, sink: Sink) -> Reading[None]:
    depth = 0
    while True:
        yield from cursor.run(_IN_PYTHON, sink)
        character = yield from cursor.peek()
        if character in ("'", '"'):
            if not (is_triple := (yield from cursor.accept(character * 3, sink))):
                yield from cursor.accept(character, sink)
            yield from read_string(cursor, character * 3 if is_triple else character, sink)
        elif not character or (not depth and character in ",)]}"):
            return
        else:
            depth += (character in "([{") - (character in ")]}")
            yield from cursor.accept(character, sink)


def _keyword_value(cursor: Cursor) -> Reading[str | None]:
    """The JSON for a literal. LFM's templates do not escape a string's quotes, so only a keyword's last one ends it."""
    yield from cursor.space()
    quote = yield from cursor.peek()
    if quote not in ("'", '"') or (yield from cursor.sees(quote * 3)):
        return as_json((yield from cursor.capture(lambda sink: _python_value(cursor, sink))).strip())
    yield from cursor.accept(quote)
    pieces = [quote]
    while True:
        text = yield from cursor.capture(lambda sink: read_string(cursor, quote, sink))
        space = yield from cursor.word(_SPACE)
        if (yield from cursor.peek()) in (",", ")", ""):
            return as_json("".join(pieces) + text)
        pieces += [text[:-1], "\\", quote, space]


def _python_call(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads `name(key=literal, ...)`. Splitting it here admits names that Python would refuse, such as `from`."""
    name = yield from cursor.word(NAME)
    if not name or (names is not None and name not in names) or not (yield from cursor.accept("(")):
        return False
    values: dict[str, str] = {}
    yield from cursor.space()
    while not (yield from cursor.accept(")")):
        key = yield from cursor.word(NAME)
        yield from cursor.space()
        if not key or key in values or not (yield from cursor.accept("=")):
            return False
        if (value := (yield from _keyword_value(cursor))) is None:
            return False
        values[key] = value
        yield from cursor.accept(",")
        yield from cursor.space()
    cursor.take()
    writer.begin_call(name)
    writer.add_arguments("{" + ", ".join(f"{quoted(key)}: {value}" for key, value in values.items()) + "}")
    return True


def read_python_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    # Without its bracket, a call could be the first words of an explanation.
    if names is not None and (yield from cursor.peek()) != "[":
        return False
    return (yield from read_series(cursor, writer, lambda: _python_call(cursor, writer, names)))


def python_call(name: str, arguments: Mapping[str, Any]) -> str:
    def literal(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str | dict) else repr(value)

    return f"{name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"
