"""Splits one reply into reasoning, content and tool calls, as it arrives."""

from __future__ import annotations

import secrets
import string
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from octavo.sampling_params import ReasoningSpan
from octavo.text.parsers.call_formats import CallFormat, Names
from octavo.text.parsers.cursor import Cursor, Markers, Reading


@dataclass
class ToolCallPiece:
    """`id` and `name` are on a call's first piece only."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallPiece] = field(default_factory=list)


@dataclass(frozen=True)
class CallRules:
    formats: Sequence[CallFormat] = ()
    names: Container[str] = ()
    allows_parallel: bool = True
    has_short_ids: bool = False
    openings: Sequence[str] | None = None
    """With a constraint, a reply is plain content unless it begins with one of these. They have no whitespace."""


class _ShownText:
    """Text for the user, less the hidden tokens. Space at its end waits until more text follows."""

    def __init__(self, hidden: Markers | None) -> None:
        self.trims_start = False
        self._has_started = False
        self._space: list[str] = []
        self._ready: list[str] = []
        self._cursor = Cursor()
        self._filter = None if hidden is None else self._without(hidden)

    def add(self, text: str, is_last: bool = False) -> None:
        if self._filter is None:
            self._show(text)
        else:
            self._cursor.add(text, is_last)
            next(self._filter, None)

    def finish(self, trims_end: bool) -> None:
        self.add("", is_last=True)
        if not trims_end:
            self._ready += self._space
        self._space.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text

    def _without(self, hidden: Markers) -> Reading[None]:
        while (yield from self._cursor.until(hidden, self._show)):
            pass

    def _show(self, text: str) -> None:
        if words := text.rstrip():
            shown = "".join(self._space) + words
            self._ready.append(shown.lstrip() if self.trims_start and not self._has_started else shown)
            self._has_started = True
            self._space.clear()
        self._space.append(text[len(words) :])


class ReplyParser:
    """Its results join to the same reply wherever the text is cut. No text makes it raise."""

    def __init__(self, reasoning: ReasoningSpan | None, rules: CallRules, hidden: Markers | None = None) -> None:
        """`hidden` holds the special tokens that the text may have, and that the user should not see."""
        self._rules = rules
        self._cursor = Cursor()
        self._content = _ShownText(hidden)
        self._reasoning = _ShownText(hidden)
        self._reasoning.trims_start = True
        self._call_count = 0
        self._calls: list[ToolCallPiece] = []
        self._arguments: list[str] = []
        self._reader = self._read(reasoning)

    def feed(self, text: str, *, is_last: bool) -> Parsed:
        """What has become certain. A result holds at most one piece of each call."""
        self._cursor.add(text, is_last)
        next(self._reader, None)
        self._gather_arguments()
        calls, self._calls = self._calls, []
        if not self._rules.allows_parallel:
            calls = [call for call in calls if call.index == 0]
        return Parsed(self._content.take(), self._reasoning.take(), calls)

    def add_content(self, text: str) -> None:
        # Where a grammar allows only calls, any other text is the start of one that was cut short.
        if self._rules.openings is None:
            self._content.add(text)

    def begin_call(self, name: str) -> None:
        self._gather_arguments()
        self._calls.append(ToolCallPiece(self._call_count, _new_call_id(self._rules.has_short_ids), name))
        self._call_count += 1
        self._content.trims_start = True

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)

    def _gather_arguments(self) -> None:
        if self._arguments:
            if not self._calls:
                self._calls.append(ToolCallPiece(self._call_count - 1))
            self._calls[-1].arguments = "".join(self._arguments)
            self._arguments.clear()

    def _read(self, reasoning: ReasoningSpan | None) -> Reading[None]:
        cursor = self._cursor
        if reasoning is not None:
            yield from self._read_reasoning(reasoning)
        if self._rules.openings is not None and not (yield from self._begins_with(self._rules.openings)):
            # The constraint allowed every token of this text, so none is hidden.
            self._content = _ShownText(None)
            yield from cursor.until(Markers(()), self._content.add)
            self._content.finish(trims_end=False)
            return
        for call_format in self._rules.formats:
            if call_format.may_be_unmarked:
                yield from self._read_calls(call_format, self._rules.names)
        self.add_content(cursor.take())
        by_opener = {opener: call_format for call_format in self._rules.formats for opener in call_format.openers}
        openers = Markers(by_opener)
        while opener := (yield from cursor.until(openers, self.add_content)):
            cursor.hold(opener)
            yield from self._read_calls(by_opener[opener], None)
        self._content.finish(trims_end=self._call_count > 0)

    def _begins_with(self, openings: Sequence[str]) -> Reading[bool]:
        """Looks ahead without consuming any text."""
        cursor, seen = self._cursor, ""
        while openings and seen not in openings:
            yield from cursor.space()
            character = yield from cursor.peek()
            yield from cursor.accept(character)
            seen += character
            openings = [opening for opening in openings if character and opening.startswith(seen)]
        cursor.put_back()
        return bool(openings)

    def _read_reasoning(self, span: ReasoningSpan) -> Reading[None]:
        """Only a block at the start counts: further on, the tag is something that the reply talks about."""
        cursor = self._cursor
        yield from cursor.space()
        if not (yield from cursor.accept(span.start)) and not span.is_open:
            return
        cursor.take()
        yield from cursor.until(Markers([span.end]), self._reasoning.add)
        self._reasoning.finish(trims_end=True)
        yield from cursor.space()
        # The indent of the answer's first line stays.
        cursor.hold(cursor.take().rpartition("\n")[2])

    def _read_calls(self, call_format: CallFormat, names: Names) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.space()
        if (yield from call_format.read(cursor, self, names)):
            for closer in call_format.closers:
                if (yield from cursor.accept(closer)):
                    cursor.take()
        self.add_content(cursor.take())


def _new_call_id(is_short: bool) -> str:
    if is_short:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"chatcmpl-tool-{secrets.token_hex(8)}"
