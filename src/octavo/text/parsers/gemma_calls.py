"""Reads Gemma 4's calls, `call:name{key:value,...}`, in which a token of its own stands on both sides of a string."""

from __future__ import annotations

import re

from octavo.text.parsers.call_format import NAME, CallWriter, Names
from octavo.text.parsers.cursor import Cursor, Markers, Reading, Sink
from octavo.text.parsers.json_calls import read_string
from octavo.text.parsers.literals import as_json, quoted

DELIMITER = '<|"|>'
# A delimiter ends a string only before one of these, or before a line break.
AFTER_STRING = ",:}]<"
KEY = re.compile(r"""[^:,{}\[\]<"'\n]*""")
_DELIMITERS = Markers([DELIMITER])
_BARE_VALUE = re.compile(r"[^,}\]<]*")
_SPACES = re.compile(" *")
_CLOSERS = {"{": "}", "[": "]"}


def read_gemma_call(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    if not (yield from cursor.accept("call:")):
        return False
    name = yield from cursor.word(NAME)
    if not name or (names is not None and name not in names) or not (yield from cursor.accept("{")):
        return False
    writer.begin_call(name)
    yield from _read_arguments(cursor, writer.add_arguments)
    yield from cursor.space()
    return True


def _read_arguments(cursor: Cursor, write: Sink) -> Reading[None]:
    """Writes valid JSON wherever the text breaks off."""
    write("{")
    closers, separator = ["}"], ""
    while closers:
        cursor.take()
        yield from cursor.space()
        if (yield from cursor.accept(",")):
            continue
        if (yield from cursor.accept_any("}]")):
            write(closers.pop())
            separator = ", "
            continue
        if closers[-1] == "}":
            if (key := (yield from _read_key(cursor))) is None:
                break
            separator += f"{key}: "
        character = yield from cursor.peek()
        if character in _CLOSERS:
            yield from cursor.accept(character)
            write(separator + character)
            closers.append(_CLOSERS[character])
            separator = ""
            continue
        if (yield from cursor.accept(DELIMITER)):
            write(separator + '"')
            yield from _read_delimited(cursor, lambda text: write(quoted(text)[1:-1]))
            write('"')
        elif text := (yield from _read_undelimited(cursor, _BARE_VALUE)):
            write(separator + (as_json(text) or quoted(text)))
        else:
            break
        separator = ", "
    if not closers or (yield from cursor.ends_within(DELIMITER)):
        cursor.take()
    write("".join(reversed(closers)))


def _read_key(cursor: Cursor) -> Reading[str | None]:
    """Reads as far as the value, and returns the key as JSON."""
    if (yield from cursor.accept(DELIMITER)):
        pieces: list[str] = []
        yield from _read_delimited(cursor, pieces.append)
        key = quoted("".join(pieces))
    else:
        text = yield from _read_undelimited(cursor, KEY)
        key = (text.startswith(("'", '"')) and as_json(text)) or quoted(text)
    yield from cursor.space()
    if not (yield from cursor.accept(":")):
        return None
    yield from cursor.space()
    return key


def _read_delimited(cursor: Cursor, sink: Sink) -> Reading[None]:
    cursor.take()
    while (yield from cursor.until(_DELIMITERS, sink, drops_cut_marker=True)):
        yield from cursor.run(_SPACES)
        character = yield from cursor.peek()
        if character in AFTER_STRING or character.isspace():
            return
        sink(DELIMITER + cursor.take())


def _read_undelimited(cursor: Cursor, bare: re.Pattern[str]) -> Reading[str]:
    """The models sometimes quote a string as JSON does, or not at all."""
    if (quote := (yield from cursor.peek())) in ("'", '"'):
        yield from cursor.accept(quote)
        return quote + (yield from cursor.capture(lambda sink: read_string(cursor, quote, sink)))
    return (yield from cursor.word(bare)).strip()
