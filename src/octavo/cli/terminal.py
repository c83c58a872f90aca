"""Reads the user's lines and shows answers. Answers go to standard output, and all else to standard error."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from octavo.errors import GenerationError, InvalidRequestError

# A model's text must not be able to send commands to the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


class Piece(NamedTuple):
    text: str
    finish_reason: str | None
    reasoning: str = ""


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)


def converse(answer: Callable[[str], object], quick: str | None) -> None:
    """Answers `quick`, whose failure is the command's, or else each line of input."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            # Windows gives a pipe or a file its legacy code page, which would turn most scripts into "?".
            is_legacy = sys.platform == "win32" and not stream.isatty() and "PYTHONIOENCODING" not in os.environ
            stream.reconfigure(encoding="utf-8" if is_legacy else None, errors="replace")
    if quick is not None:
        answer(quick)
        return
    for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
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


def note(text: str, opening: str = "") -> None:
    print(f"{opening}[{text}]", file=sys.stderr, flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        # Gives `input` its line editing and history, where the platform has them.
        importlib.import_module("readline")
    end_of_input = "Ctrl-Z with Enter" if sys.platform == "win32" else "Ctrl-D"
    note(f"Ctrl-C stops an answer, and {end_of_input} leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            note(f"{end_of_input} leaves.", opening="\n")
        except EOFError:
            print(file=sys.stderr)
            return
