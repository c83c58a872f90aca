"""What describes one way in which models write tool calls.

A reader drops the held text once it knows that the text is a call's syntax. What it leaves held is shown as content.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from octavo.text.parsers.bare_values import ParameterTypes
from octavo.text.parsers.cursor import Cursor, Reading

NAME = re.compile(r"[\w.:/-]*")
# In a syntax or a tag, it stands for optional whitespace.
GAP = "~"

# The function names that count as a call. None allows any name, and is used after an unambiguous marker.
Names = Container[str] | None


class CallWriter(Protocol):
    @property
    def is_constrained(self) -> bool:
        """Whether a grammar guides the model, so that the text has no mistakes to make up for."""

    def parameter_types(self, name: str) -> ParameterTypes: ...

    def add_content(self, text: str) -> None: ...

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


@dataclass(frozen=True)
class XmlTags:
    """The tags of a format in which each value is bare text. A call is these in their order, with a name and keys."""

    opener: str
    name_start: str
    name_end: str
    key_start: str
    key_end: str
    value_end: str
    call_end: str
    closer: str
    padding: str = ""
    """Stands on both sides of a value."""
    groups_calls: bool = False
    """Whether all calls share one opener and closer."""
    typed_key_end: str = ""
    """Takes the place of `key_end` before a value that is no string."""


# How arguments are written.
Notation = XmlTags | Literal["json", "python", "gemma"]


@dataclass(frozen=True)
class CallSyntax:
    """What a grammar admits of a format. It has the placeholders `$name`, `$id` and `$arguments`."""

    before: str
    head: str
    """The start of one call. With `before`, it tells calls from an answer."""
    rest: str
    between: str | None
    """None, if a reply holds one call."""
    after: str = ""
    notation: Notation = "json"
    signs: tuple[str, ...] = ()
    """A constraint whose text has all of these describes answers that look like such a call. Default: the opener."""

    def spelling(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1]

    def opening(self, name: str) -> str:
        """Without whitespace."""
        brace = "{" if self.notation == "json" and self.rest.lstrip(GAP).startswith("$arguments") else ""
        text = (self.before + self.head).replace(GAP, "").replace("$name", self.spelling(name))
        return "".join((text + brace).split())


@dataclass(frozen=True)
class CallFormat:
    read: Callable[[Cursor, CallWriter, Names], Reading[bool]]
    """Reads calls that follow one another, and says whether there was one."""
    syntaxes: tuple[CallSyntax, ...] = ()
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    may_be_unmarked: bool = False
    """Whether a reply can begin with a call that has no opener."""
    unmarked_start: str = ""
    """Starts a call anywhere in a reply, if the model has left the opener out."""
    end_tokens: tuple[str, ...] = ()
    """With these the model hands its turn to the tools. Not every checkpoint lists them."""
    signature: str = ""
    """Matches a rendered call in this format. NAME stands for the function's name, and KEY for its argument's."""
    announcement: str = ""
    """Matches the prompt of a template that lists tools for this format, and leaves it to the caller to write calls."""
    write: Callable[[Sequence[tuple[str, Mapping[str, Any]]]], str] | None = None
    """Writes calls for such a template."""
    preamble: tuple[str, str] | None = None
    """For a template with no place for text before a call: how a call starts, and what goes before it, with `{}`."""
