"""Reads calls whose arguments are JSON. Those are passed on as they are written."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from octavo.text.parsers.call_format import NAME, CallWriter, Names
from octavo.text.parsers.cursor import Cursor, Reading, Sink

_ARGUMENT_KEYS = ("arguments", "parameters")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
# JSON has no `<` outside a string, so a closing tag ends arguments that lack their last brace.
_IN_JSON = re.compile(r'[^"{}\[\]<]*')


def read_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    """Reads on from an opening quote to the closing one."""
    while True:
        yield from cursor.run(_IN_STRING[quote[0]], sink)
        if (yield from cursor.accept(quote, sink)) or not (yield from cursor.peek()):
            return
        yield from cursor.accept("\\", sink)
        yield from cursor.accept((yield from cursor.peek()), sink)


def read_json_value(cursor: Cursor, sink: Sink, *, halves_braces: bool = False) -> Reading[None]:
    """Finds a value's end, and does not check the value. JSON never has `{{`, so halving harms no valid text."""
    # For each open bracket.
    are_doubled: list[bool] = []
    while True:
        character = yield from cursor.peek()
        if (yield from cursor.accept('"', sink)):
            yield from read_string(cursor, character, sink)
        elif character in ("{", "["):
            yield from cursor.accept(character, sink)
            are_doubled.append(halves_braces and character == "{" and (yield from cursor.accept("{", _drop)))
        elif are_doubled and character in ("}", "]"):
            yield from cursor.accept(character, sink)
            if are_doubled.pop():
                yield from cursor.accept("}", _drop)
        else:
            yield from cursor.run(_SCALAR, sink)
            return
        if not are_doubled:
            return
        yield from cursor.run(_IN_JSON, sink)


def _drop(_: str) -> None:
    pass


def _with_braces_halved(text: str) -> str:
    cursor, pieces = Cursor(), list[str]()
    cursor.add(text, is_last=True)
    next(read_json_value(cursor, pieces.append, halves_braces=True), None)
    return "".join(pieces)


def _json_text(cursor: Cursor) -> Reading[str]:
    text = yield from cursor.capture(lambda sink: read_json_value(cursor, sink))
    yield from cursor.space()
    return text


def _decode_string(text: str) -> str | None:
    try:
        # Encoding refuses an escape for half of a surrogate pair, which no response could carry.
        return str(json.loads(text)).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None


def _stream_call(cursor: Cursor, writer: CallWriter, name: str, halves_braces: bool = False) -> Reading[None]:
    cursor.take()
    writer.begin_call(name)
    yield from read_json_value(cursor, writer.add_arguments, halves_braces=halves_braces)


def _json_call(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads `{"name": ..., "arguments": {...}}`. It gives up early, so that other JSON streams as content."""
    name = arguments = None
    has_begun = False
    goes_on = yield from cursor.accept("{")
    # The template in Qwen2.5's GGUF files shows the model a call in doubled braces.
    is_doubled = goes_on and (yield from cursor.accept("{"))
    while goes_on:
        yield from cursor.space()
        key = _decode_string((yield from _json_text(cursor)))
        if not (yield from cursor.accept(":")):
            break
        yield from cursor.space()
        if key == "name" and name is None:
            name = _decode_string((yield from _json_text(cursor)))
            if not name or (names is not None and name not in names):
                break
        elif key in _ARGUMENT_KEYS and arguments is None and not has_begun:
            if name and (yield from cursor.peek()) == "{":
                yield from _stream_call(cursor, writer, name, is_doubled)
                has_begun = True
                yield from cursor.space()
            else:
                text = yield from _json_text(cursor)
                text = _with_braces_halved(text) if is_doubled else text
                # Some models write the arguments as a string of JSON.
                arguments = "{}" if text in ("null", '""') else _decode_string(text) or text
                if not arguments.lstrip().startswith("{"):
                    break
        elif key in ("id", "type"):
            yield from _json_text(cursor)
        else:
            break
        if (yield from cursor.accept("}")):
            # The model seldom closes as many as it opened.
            while is_doubled and (yield from cursor.accept("}")):
                pass
            if name and not has_begun:
                writer.begin_call(name)
                writer.add_arguments(arguments or "{}")
                has_begun = True
            if has_begun:
                cursor.take()
            break
        goes_on = yield from cursor.accept(",")
    if has_begun:
        writer.add_content(cursor.take())
    return has_begun


def read_series(cursor: Cursor, writer: CallWriter, read_call: Callable[[], Reading[bool]]) -> Reading[bool]:
    """Reads calls in a list, or parted by commas, semicolons or space."""
    is_list = yield from cursor.accept("[")
    yield from cursor.space()
    if not (yield from read_call()):
        return False
    while True:
        yield from cursor.space()
        if is_list and (yield from cursor.accept("]")):
            cursor.take()
            return True
        if (yield from cursor.accept(",")) or (yield from cursor.accept(";")):
            cursor.take()
        elif not (yield from read_call()):
            writer.add_content(cursor.take())
            return True


def read_json_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    return read_series(cursor, writer, lambda: _json_call(cursor, writer, names))


def read_mistral_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads a JSON list of calls, or `name[CALL_ID]id[ARGS]{...}`, in which either marker may be missing."""
    name = yield from cursor.word(NAME)
    if not name:
        return (yield from read_json_calls(cursor, writer, names))
    if (yield from cursor.accept("[CALL_ID]")):
        yield from cursor.word(NAME)
    yield from cursor.accept("[ARGS]")
    yield from cursor.space()
    if (yield from cursor.peek()) != "{":
        return False
    yield from _stream_call(cursor, writer, name)
    return True
