"""Splits one reply into reasoning, content and tool calls, as it arrives."""

from __future__ import annotations

import secrets
import string
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from octavo.sampling_params import ReasoningSpan
from octavo.sampling_params.schemas import Schema
from octavo.text.parsers import harmony
from octavo.text.parsers.bare_values import ParameterTypes
from octavo.text.parsers.call_format import CallFormat, Names
from octavo.text.parsers.call_formats import HARMONY
from octavo.text.parsers.checked_calls import HeldCalls, ToolCallPiece
from octavo.text.parsers.cursor import Cursor, Markers, Reading
from octavo.text.parsers.reasoning_formats import CHANNELS, ReasoningFormat
from octavo.text.parsers.shown_text import ShownText

# The formats' markers come in few combinations.
_markers = cache(lambda *markers: Markers(markers))


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallPiece] = field(default_factory=list)
    reasoning_ranges: list[tuple[int, int]] = field(default_factory=list)
    """Where the reasoning and its tags stand, in characters of the whole reply. Ranges may overlap."""
    fault: str = ""
    """Why a call was left out at the end of the reply: it does not fit its schema."""


@dataclass(frozen=True)
class CallRules:
    formats: Sequence[CallFormat] = ()
    tools: Mapping[str, ParameterTypes] = field(default_factory=dict)
    allows_parallel: bool = True
    has_short_ids: bool = False
    openings: Sequence[str] | None = None
    """With a constraint, a reply is plain content unless it begins with one of these. They have no whitespace."""
    checked: Mapping[str, Schema] = field(default_factory=dict)
    """The schemas that say more than the grammar. Calls of these tools wait for the end of the reply."""
    allowed: Container[str] | None = None
    """If given, calls of other tools are left out."""


class ReplyParser:
    """Its results join to the same reply wherever the text is cut. No text makes it raise."""

    def __init__(
        self,
        reasoning: ReasoningSpan | None,
        rules: CallRules,
        hidden: Markers | None = None,
        reasoning_format: ReasoningFormat | None = None,
    ) -> None:
        """`hidden` holds the special tokens that the text may have, and that the user should not see."""
        self._rules = rules
        self._cursor = Cursor()
        self._content = ShownText(hidden)
        self._reasoning = ShownText(hidden)
        self._reasoning.trims_start = True
        self._reasoning_start = 0
        self._reasoning_ranges: list[tuple[int, int]] = []
        self._call_count = 0
        self._calls: list[ToolCallPiece] = []
        self._arguments: list[str] = []
        self._is_left_out = False
        self._held = HeldCalls(rules.checked)
        self._by_opener = {opener: form for form in rules.formats for opener in form.openers}
        self._reader = self._read(reasoning, reasoning_format)

    def feed(self, text: str, *, is_last: bool) -> Parsed:
        """What has become certain. A result holds at most one piece of each call.

        If calls were held back, the last one waits for a subprocess.
        """
        self._cursor.add(text, is_last)
        next(self._reader, None)
        self._gather_arguments()
        calls, self._calls = self._calls, []
        ranges, self._reasoning_ranges = self._reasoning_ranges, []
        if not self._rules.allows_parallel:
            calls = [call for call in calls if call.index == 0]
        calls = self._held.pass_on(calls)
        released, fault = self._held.release() if is_last else ([], "")
        return Parsed(self._content.take(), self._reasoning.take(), calls + released, ranges, fault)

    @property
    def is_constrained(self) -> bool:
        return self._rules.openings is not None

    def parameter_types(self, name: str) -> ParameterTypes:
        return self._rules.tools.get(name) or ParameterTypes({})

    def add_content(self, text: str) -> None:
        # Where a grammar allows only calls, any other text is the start of one that was cut short.
        if not self.is_constrained:
            self._content.add(text)

    def begin_call(self, name: str) -> None:
        self._gather_arguments()
        self._is_left_out = self._rules.allowed is not None and name not in self._rules.allowed
        if self._is_left_out:
            return
        self._calls.append(ToolCallPiece(self._call_count, _new_call_id(self._rules.has_short_ids), name))
        self._call_count += 1
        self._content.trims_start = True

    def add_arguments(self, text: str) -> None:
        if not self._is_left_out:
            self._arguments.append(text)

    def _gather_arguments(self) -> None:
        if self._arguments:
            if not self._calls:
                self._calls.append(ToolCallPiece(self._call_count - 1))
            self._calls[-1].arguments = "".join(self._arguments)
            self._arguments.clear()

    def _add_reasoning(self, text: str = "") -> None:
        """All that has been read of this block counts as reasoning."""
        self._reasoning.add(text)
        self._reasoning_ranges.append((self._reasoning_start, self._cursor.offset))

    def _read(self, span: ReasoningSpan | None, form: ReasoningFormat | None) -> Reading[None]:
        if span is not None and form is CHANNELS:
            yield from self._read_messages()
        else:
            has_reasoned = span is not None and (yield from self._read_reasoning(span))
            if has_reasoned and form is not None and form.answer_tags and not self.is_constrained:
                self._cursor.put_back()
                if (yield from self._cursor.accept(form.answer_tags[0], lambda _: None)):
                    self._content.trims_start = True
                    yield from self._read_answer(form.answer_tags[1])
            yield from self._read_answer()
        self._reasoning.finish(trims_end=True)
        self._content.finish(trims_end=self._call_count > 0)

    def _read_messages(self) -> Reading[None]:
        """Harmony's. The texts of several messages are joined as paragraphs."""
        cursor, start = self._cursor, 0
        reads_calls = HARMONY in self._rules.formats
        while header := (yield from harmony.read_header(cursor)):
            name = header.function(self._rules.tools) if reads_calls else ""
            if name and (yield from harmony.read_arguments(cursor, self, name)):
                marker = yield from cursor.until(
                    _markers(*harmony.MESSAGE_ENDS), self.add_content, drops_cut_marker=True
                )
            elif header.is_reasoning:
                self._reasoning_start = start
                self._reasoning.begin_paragraph()
                self._add_reasoning(cursor.take())
                marker = yield from cursor.until(_markers(*harmony.MESSAGE_ENDS), self._add_reasoning)
                if marker not in harmony.HEADER_STARTS:
                    self._add_reasoning()
            else:
                self._content.begin_paragraph()
                marker = yield from self._read_answer(*harmony.MESSAGE_ENDS)
            if marker in harmony.HEADER_STARTS:
                cursor.hold(marker)
                cursor.put_back()
            start = cursor.offset

    def _read_answer(self, *ends: str) -> Reading[str]:
        """Reads content and calls as far as one of `ends`, which it returns, or to the end of the reply."""
        cursor, rules = self._cursor, self._rules
        if rules.openings is not None and not (yield from self._begins_with(rules.openings)):
            # The constraint allowed every token of this text, so none is hidden.
            self._content.show_all()
            return (yield from cursor.until(_markers(), self._content.add))
        for call_format in rules.formats:
            if call_format.may_be_unmarked:
                yield from self._read_calls(call_format, rules.tools)
        self.add_content(cursor.take())
        unmarked = {form.unmarked_start: form for form in rules.formats}
        markers = _markers(*self._by_opener, *unmarked, *ends)
        while (marker := (yield from cursor.until(markers, self.add_content))) and marker not in ends:
            cursor.hold(marker)
            if marker in self._by_opener:
                yield from self._read_marked_calls(marker)
            else:
                cursor.put_back()
                yield from self._read_calls(unmarked[marker], rules.tools)
        return marker

    def _read_marked_calls(self, opener: str) -> Reading[None]:
        """Several formats share `hermes`'s opener. It comes last among them, and reads a JSON object."""
        formats = [form for form in self._rules.formats if opener in form.openers]
        yield from self._cursor.space()
        is_json = (yield from self._cursor.peek()) == "{"
        yield from self._read_calls(formats[-1 if is_json else 0], None)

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

    def _read_reasoning(self, span: ReasoningSpan) -> Reading[bool]:
        """Only a block at the start counts: further on, the tag is something that the reply talks about."""
        cursor = self._cursor
        yield from cursor.space()
        if not (yield from cursor.accept(span.start)) and not span.is_open:
            return False
        cursor.take()
        self._add_reasoning()
        markers = _markers(span.end, *self._by_opener)
        while (marker := (yield from cursor.until(markers, self._add_reasoning))) in self._by_opener:
            if (yield from self._look_for_last_calls(marker, span.end)):
                return True
        self._add_reasoning()
        self._reasoning.finish(trims_end=True)
        yield from cursor.space()
        # The indent of the answer's first line stays.
        cursor.hold(cursor.take().rpartition("\n")[2])
        return True

    def _look_for_last_calls(self, opener: str, end: str) -> Reading[bool]:
        """Some models call a tool before they close their reasoning, and some draft a call there and think on.

        So calls within reasoning count if nothing but its end follows them. They are then left to be read.
        """
        cursor, closers = self._cursor, self._by_opener[opener].closers
        pieces = [opener]
        character = yield from cursor.peek()
        goes_on = character.isalnum() or character in tuple("\n<{[_" + " " * self.is_constrained)
        while goes_on:
            marker = yield from cursor.until(_markers(end, *closers), pieces.append)
            if marker == end:
                cursor.hold(marker)
                break
            pieces.append(marker)
            yield from cursor.space()
            if goes_on := bool(marker) and (yield from cursor.accept(opener)):
                pieces.append(cursor.take())
            else:
                yield from cursor.accept(end)
        yield from cursor.space()
        text = "".join(pieces)
        if not (yield from cursor.peek()):
            calls = ReplyParser(None, replace(self._rules, checked={})).feed(text, is_last=True)
            if calls.tool_calls and not calls.content and all(c.name in self._rules.tools for c in calls.tool_calls):
                cursor.take()
                cursor.hold(text)
                cursor.put_back()
                return True
        cursor.put_back()
        self._add_reasoning(text)
        return False

    def _read_calls(self, call_format: CallFormat, names: Names) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.space()
        closers = call_format.closers
        if (yield from call_format.read(cursor, self, names)) and (
            (yield from cursor.accept_any(closers)) or (yield from cursor.ends_within(*closers))
        ):
            cursor.take()
        self.add_content(cursor.take())


def _new_call_id(is_short: bool) -> str:
    if is_short:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"chatcmpl-tool-{secrets.token_hex(8)}"
