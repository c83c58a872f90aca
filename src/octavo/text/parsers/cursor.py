"""Reads text that arrives in pieces, as if it were whole.

A reader is a generator that yields when it needs more text. No step looks at where a piece ends, and a
reader goes back at most once, so the result is the same for any cut and the time is linear.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Markers:
    """Strings to look for. If two start at the same position, the longer wins."""

    def __init__(self, markers: Iterable[str]) -> None:
        ordered = sorted(filter(None, markers), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
        self._beginnings = {marker[:length] for marker in ordered for length in range(1, len(marker))}
        self._longest = len(ordered[0]) if ordered else 0

    def undecided_from(self, text: str, start: int) -> int:
        """Where the longest end of the text that could still become a marker starts."""
        for position in range(max(start, len(text) - self._longest + 1), len(text)):
            if text[position:] in self._beginnings:
                return position
        return len(text)


class Cursor:
    """Text that is read without a sink is held, until the reader knows what it is and calls `take`."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._held: list[str] = []
        self._added = 0

    @property
    def offset(self) -> int:
        """How many characters of the whole text have been read."""
        return self._added - len(self._text) + self._position

    def add(self, text: str, is_last: bool) -> None:
        self._added += len(text)
        self._text = self._text[self._position :] + text
        self._position = 0
        self._has_ended = is_last

    def hold(self, text: str) -> None:
        self._held.append(text)

    def take(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def put_back(self) -> None:
        """Makes the held text unread again."""
        held = self.take()
        if self._text.endswith(held, 0, self._position):
            self._position -= len(held)
        else:
            self._text, self._position = held + self._text[self._position :], 0

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def accept(self, literal: str, sink: Sink | None = None) -> Reading[bool]:
        """Reads `literal` if it comes next."""
        if is_next := (yield from self.sees(literal)):
            self._advance(self._position + len(literal), sink)
        return is_next

    def accept_any(self, literals: Iterable[str]) -> Reading[bool]:
        """Reads the first of `literals` that comes next."""
        for literal in literals:
            if (yield from self.accept(literal)):
                return True
        return False

    def ends_within(self, *literals: str) -> Reading[bool]:
        """Reads the rest of the text if it is empty, or is one of `literals` cut short."""
        yield from self.peek()
        for literal in literals:
            if not (yield from self.sees(literal)):
                rest = self._text[self._position : self._position + len(literal)]
                if literal.startswith(rest):
                    return (yield from self.accept(rest))
        return not (yield from self.peek())

    def capture(self, read: Callable[[Sink], Reading[object]]) -> Reading[str]:
        """Holds what `read` reads, and returns it too."""
        pieces: list[str] = []
        yield from read(pieces.append)
        text = "".join(pieces)
        self.hold(text)
        return text

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        """Like `run`, but returns the text too."""
        return self.capture(lambda sink: self.run(characters, sink))

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Reads as far as a pattern of the form `[...]*` matches."""
        while True:
            if match := characters.match(self._text, self._position):
                self._advance(match.end(), sink)
            if self._position < len(self._text) or self._has_ended:
                return
            yield

    def space(self) -> Reading[None]:
        return self.run(_SPACE)

    def until(self, markers: Markers, sink: Sink, *, drops_cut_marker: bool = False) -> Reading[str]:
        """Passes the text before the next marker to `sink`. Returns that marker, or "" at the end."""
        while True:
            undecided = len(self._text) if self._has_ended else markers.undecided_from(self._text, self._position)
            match = markers.pattern.search(self._text, self._position)
            if match and match.start() < undecided:
                self._advance(match.start(), sink)
                self._position = match.end()
                return match[0]
            if self._has_ended and drops_cut_marker:
                undecided = markers.undecided_from(self._text, self._position)
            self._advance(undecided, sink)
            if self._has_ended:
                self._position = len(self._text)
                return ""
            yield

    def _advance(self, end: int, sink: Sink | None) -> None:
        if end > self._position:
            start, self._position = self._position, end
            (sink or self.hold)(self._text[start:end])
