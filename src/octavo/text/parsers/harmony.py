"""Harmony, gpt-oss's format. A reply is messages, and each one's header names a channel and perhaps a recipient."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

from octavo.text.parsers.call_format import CallWriter, Names
from octavo.text.parsers.cursor import Cursor, Markers, Reading
from octavo.text.parsers.json_calls import read_json_value

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
END_TOKENS = ("<|call|>", "<|return|>")
# A header may follow a message that was not closed.
HEADER_STARTS = (START, CHANNEL)
MESSAGE_ENDS = (END, *END_TOKENS, *HEADER_STARTS)
_HEADER_ENDS = Markers([MESSAGE, END, *END_TOKENS])
_FIRST_WORDS = (*HEADER_STARTS, CONSTRAIN, MESSAGE, "to=")
_NAMESPACE = "functions."
_CHANNEL = re.compile(re.escape(CHANNEL) + r"\s*(\w*)")
_RECIPIENT = re.compile(r"(?<![\w])to=([\w.:/-]+)")
# The rest of a header that was cut short.
_UNFINISHED = re.compile(r"\s*(t|to|to=.*|<.*|\w*<.*)?", re.DOTALL)


class Header(NamedTuple):
    channel: str
    recipient: str = ""

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis"

    def function(self, tools: Container[str]) -> str:
        """The recipient decides, since the models often call on the analysis channel. Empty, if this is no call."""
        if self.recipient in ("assistant", "user", "all") and self.recipient not in tools:
            return ""
        return self.recipient if self.recipient in tools else self.recipient.removeprefix(_NAMESPACE)


def read_header(cursor: Cursor) -> Reading[Header | None]:
    """Reads as far as the message's text. Text with no header counts as the answer. None, at the end of the reply."""
    yield from cursor.space()
    if (yield from cursor.ends_within(*_FIRST_WORDS)):
        cursor.take()
        return None
    has_header = yield from cursor.accept_any(_FIRST_WORDS)
    cursor.put_back()
    if not has_header:
        return Header("final")
    pieces: list[str] = []
    marker = yield from cursor.until(_HEADER_ENDS, pieces.append)
    text = "".join(pieces)
    channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
    if marker != MESSAGE:
        # The model may have left out the token before the message's text.
        rest = text[channel.end() :] if channel and not recipient else ""
        cursor.hold(("" if _UNFINISHED.fullmatch(rest) else rest.lstrip()) + marker)
        cursor.put_back()
        recipient = None
    return Header(channel[1] if channel else "final", recipient[1] if recipient else "")


def read_arguments(cursor: Cursor, writer: CallWriter, name: str) -> Reading[bool]:
    """Reads the text of a message to a function, unless it is something other than a JSON object or nothing."""
    yield from cursor.space()
    is_empty = (yield from cursor.accept_any(MESSAGE_ENDS)) or not (yield from cursor.peek())
    if not is_empty and (yield from cursor.peek()) != "{":
        return False
    cursor.put_back()
    writer.begin_call(name)
    yield from cursor.space()
    cursor.take()
    if is_empty:
        writer.add_arguments("{}")
    else:
        yield from read_json_value(cursor, writer.add_arguments)
    return True


def read_no_calls(cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
    """A call is a message of its own, so none starts within a message's text."""
    yield from ()
    return False
