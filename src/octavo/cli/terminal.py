"""Reads the user's lines and shows answers. Answers go to standard output, and all else to standard error."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from octavo.errors import GenerationError, InvalidRequestError

# A model's text must not be able to send commands to the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})
_FAREWELLS = ("/bye", "/exit", "/quit")


class Piece(NamedTuple):
    text: str
    finish_reason: str | None
    reasoning: str = ""


class Command(NamedTuple):
    # It follows the command's name in a sentence.
    description: str
    run: Callable[[], None]


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)


def converse(answer: Callable[[str], object], quick: str | None, commands: Mapping[str, Command] | None = None) -> None:
    """Answers `quick`, whose failure is the command's, or else each message typed or each line of a pipe."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            # Windows gives a pipe or a file its legacy code page, which would turn most scripts into "?".
            is_legacy = sys.platform == "win32" and not stream.isatty() and "PYTHONIOENCODING" not in os.environ
            stream.reconfigure(encoding="utf-8" if is_legacy else None, errors="replace")
    if quick is not None:
        answer(quick)
        return
    for line in _typed_messages(commands or {}) if sys.stdin.isatty() else sys.stdin:
        try:
            if line.strip():
                answer(line.rstrip("\r\n"))
        except InvalidRequestError as error:
            note(f"That was left out: {error}")
        except GenerationError as error:
            note(f"The answer failed: {error}")


def show(pieces: Generator[Piece, None, None], cut_note: str | None = None) -> str:
    """Prints an answer as it comes, until it ends or Ctrl-C stops it. Returns its text."""
    parts, ending = [], None
    try:
        with closing(pieces):
            for piece in pieces:
                parts.append(piece.text)
                print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
                print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
                if piece.finish_reason == "length":
                    ending = cut_note
    except KeyboardInterrupt:
        ending = "Stopped."
    finally:
        print(flush=True)
    if ending is not None:
        note(ending)
    return "".join(parts)


def note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def _typed_messages(commands: Mapping[str, Command]) -> Iterator[str]:
    """Runs the commands among them."""
    from octavo.cli.line_editor import typed_messages

    listing = "".join(f"{name} {command.description}, " for name, command in commands.items())
    usage = f"Ctrl-C stops an answer, Alt-Enter starts a new line, {listing}and /bye or Ctrl-D leaves."
    note(usage)
    for text in typed_messages([*commands, "/bye"]):
        word = text.strip().lower()
        if word in _FAREWELLS:
            return
        if word in commands:
            commands[word].run()
        elif re.fullmatch(r"/[a-z?]+", word):
            note(usage if word in ("/help", "/?") else f"There is no command {word}. {usage}")
        else:
            yield text
