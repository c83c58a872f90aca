"""The ways in which models write tool calls.

A reader drops the held text once it knows that the text is a call's syntax. What it leaves held is shown as content.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from octavo.text.parsers.cursor import Cursor, Reading, Sink

_ARGUMENT_KEYS = ("arguments", "parameters")
NAME = re.compile(r"[\w.:/-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
# JSON has no `<` outside a string, so a closing tag ends arguments that lack their last brace.
_IN_JSON = re.compile(r'[^"{}\[\]<]*')
_IN_PYTHON = re.compile(r"""[^"'{}\[\](),]*""")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}

# The function names that count as a call. None allows any name, and is used after an unambiguous marker.
Names = Container[str] | None


class CallWriter(Protocol):
    def add_content(self, text: str) -> None: ...

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


@dataclass(frozen=True)
class CallFormat:
    read: Callable[[Cursor, CallWriter, Names], Reading[bool]]
    """Reads calls that follow one another, and says whether there was one."""
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    may_be_unmarked: bool = False
    """Whether a reply can begin with a call that has no opener."""
    signature: str = ""
    """Matches a rendered call in this format. NAME stands for the function's name."""


def _capture(cursor: Cursor, read: Callable[[Sink], Reading[object]]) -> Reading[str]:
    """Holds what `read` reads, and returns it too."""
    pieces: list[str] = []
    yield from read(pieces.append)
    text = "".join(pieces)
    cursor.hold(text)
    return text


def _word(cursor: Cursor) -> Reading[str]:
    return _capture(cursor, lambda sink: cursor.run(NAME, sink))


def _string(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    """Reads on from an opening quote to the closing one."""
    while True:
        yield from cursor.run(_IN_STRING[quote[0]], sink)
        if (yield from cursor.accept(quote, sink)) or not (yield from cursor.peek()):
            return
        yield from cursor.accept("\\", sink)
        yield from cursor.accept((yield from cursor.peek()), sink)


def _json_value(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Finds a value's end, and does not check the value."""
    depth = 0
    while True:
        character = yield from cursor.peek()
        if (yield from cursor.accept('"', sink)):
            yield from _string(cursor, character, sink)
        elif character in ("{", "[") or (depth and character in ("}", "]")):
            depth += 1 if character in "{[" else -1
            yield from cursor.accept(character, sink)
        else:
            yield from cursor.run(_SCALAR, sink)
            return
        if not depth:
            return
        yield from cursor.run(_IN_JSON, sink)


def _json_text(cursor: Cursor) -> Reading[str]:
    text = yield from _capture(cursor, lambda sink: _json_value(cursor, sink))
    yield from cursor.space()
    return text


def _decode_string(text: str) -> str | None:
    try:
        # Encoding refuses an escape for half of a surrogate pair, which no response could carry.
        return str(json.loads(text)).encode().decode() if text.startswith('"') else None
    except ValueError:
        return None


def _stream_call(cursor: Cursor, writer: CallWriter, name: str) -> Reading[None]:
    cursor.take()
    writer.begin_call(name)
    yield from _json_value(cursor, writer.add_arguments)


def _json_call(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads `{"name": ..., "arguments": {...}}`. It gives up early, so that other JSON streams as content."""
    name = arguments = None
    has_begun = False
    goes_on = yield from cursor.accept("{")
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
                yield from _stream_call(cursor, writer, name)
                has_begun = True
                yield from cursor.space()
            else:
                text = yield from _json_text(cursor)
                # Some models write the arguments as a string of JSON.
                arguments = "{}" if text in ("null", '""') else _decode_string(text) or text
                if not arguments.lstrip().startswith("{"):
                    break
        elif key in ("id", "type"):
            yield from _json_text(cursor)
        else:
            break
        if (yield from cursor.accept("}")):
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


def _series(cursor: Cursor, writer: CallWriter, read_call: Callable[[], Reading[bool]]) -> Reading[bool]:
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


def _json_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    return _series(cursor, writer, lambda: _json_call(cursor, writer, names))


def _mistral_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads a JSON list of calls, or `name[CALL_ID]id[ARGS]{...}`, in which either marker may be missing."""
    name = yield from _word(cursor)
    if not name:
        return (yield from _json_calls(cursor, writer, names))
    if (yield from cursor.accept("[CALL_ID]")):
        yield from _word(cursor)
    yield from cursor.accept("[ARGS]")
    yield from cursor.space()
    if (yield from cursor.peek()) != "{":
        return False
    yield from _stream_call(cursor, writer, name)
    return True


def _python_value(cursor: Cursor, sink: Sink) -> Reading[None]:
    depth = 0
    while True:
        yield from cursor.run(_IN_PYTHON, sink)
        character = yield from cursor.peek()
        if character in ("'", '"'):
            if not (is_triple := (yield from cursor.accept(character * 3, sink))):
                yield from cursor.accept(character, sink)
            yield from _string(cursor, character * 3 if is_triple else character, sink)
        elif not character or (not depth and character in ",)]}"):
            return
        else:
            depth += (character in "([{") - (character in ")]}")
            yield from cursor.accept(character, sink)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _literal(source: str) -> object:
    """JSON is tried first, since Python reads a few of its escapes otherwise. Nothing is run."""
    try:
        return json.loads(source)
    except ValueError:
        return ast.literal_eval(_JsonConstants().visit(ast.parse(source.strip(), mode="eval")))


def _python_arguments(sources: dict[str, str]) -> str | None:
    """The JSON for Python literals."""
    try:
        values = {key: _literal(source) for key, source in sources.items()}
        return json.dumps(values, ensure_ascii=False, allow_nan=False).encode().decode()
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None


def _python_call(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """Reads `name(key=literal, ...)`. Splitting it here admits names that Python would refuse, such as `from`."""
    name = yield from _word(cursor)
    if not name or (names is not None and name not in names) or not (yield from cursor.accept("(")):
        return False
    sources: dict[str, str] = {}
    yield from cursor.space()
    while not (yield from cursor.accept(")")):
        key = yield from _word(cursor)
        yield from cursor.space()
        if not key or key in sources or not (yield from cursor.accept("=")):
            return False
        sources[key] = yield from _capture(cursor, lambda sink: _python_value(cursor, sink))
        yield from cursor.accept(",")
        yield from cursor.space()
    if (arguments := _python_arguments(sources)) is None:
        return False
    cursor.take()
    writer.begin_call(name)
    writer.add_arguments(arguments)
    return True


def _python_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    # Without its bracket, a call could be the first words of an explanation.
    if names is not None and (yield from cursor.peek()) != "[":
        return False
    return (yield from _series(cursor, writer, lambda: _python_call(cursor, writer, names)))


# What the schema for `required` and for a named tool makes a model write.
FORCED = CallFormat(_json_calls, may_be_unmarked=True)

CALL_FORMATS = {
    "hermes": CallFormat(_json_calls, ("<tool_call>",), ("</tool_call>",), signature=r'<tool_call>\s*\{[^<]*"NAME"'),
    "mistral": CallFormat(
        _mistral_calls,
        ("[TOOL_CALLS]",),
        inner_markers=("[CALL_ID]", "[ARGS]"),
        signature=r'\[TOOL_CALLS\]\s*(NAME|\[\s*\{[^\]]*"NAME")',
    ),
    "llama3_json": CallFormat(
        _json_calls,
        ("<|python_tag|>", "<|python_start|>"),
        ("<|python_end|>",),
        may_be_unmarked=True,
        signature=r'\{\s*"name":\s*"NAME",\s*"parameters":',
    ),
    "pythonic": CallFormat(
        _python_calls,
        ("<|python_tag|>", "<|python_start|>", "<|tool_call_start|>"),
        ("<|python_end|>", "<|tool_call_end|>"),
        may_be_unmarked=True,
        signature=r"\[\s*NAME\(",
    ),
}
