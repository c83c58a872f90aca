"""Reads calls whose values are bare text between tags. One reader serves every set of tags."""

from __future__ import annotations

import re
from dataclasses import astuple
from typing import NamedTuple

from octavo.text.parsers.bare_values import ANY_VALUE, BareValue, ParameterTypes
from octavo.text.parsers.call_format import GAP, NAME, CallFormat, CallSyntax, CallWriter, Names, XmlTags
from octavo.text.parsers.cursor import Cursor, Markers, Reading
from octavo.text.parsers.literals import quoted

KEY = re.compile(r'[^<>"\n]*')


class _Next(NamedTuple):
    """A parameter, or with no key the end of the call."""

    key: str | None = None
    is_typed: bool = False


def xml_format(tags: XmlTags) -> CallFormat:
    closing, opening = f"{GAP}{tags.closer}", f"{tags.opener}{GAP}"
    syntax = CallSyntax(
        before=opening,
        head=f"{tags.name_start}$name{tags.name_end}",
        rest=f"$arguments{GAP}{tags.call_end}",
        between=GAP if tags.groups_calls else closing + GAP + opening,
        after=closing,
        notation=tags,
    )
    signature = f"{opening}{tags.name_start}NAME{tags.name_end}{GAP}{tags.key_start}KEY"
    return CallFormat(
        _XmlReader(tags).read,
        (syntax,),
        (tags.opener,),
        (tags.closer,),
        tuple(tag for tag in astuple(tags) if isinstance(tag, str)),
        unmarked_start=tags.name_start,
        signature=r"\s*".join(map(re.escape, signature.split(GAP))),
    )


class _XmlReader:
    def __init__(self, tags: XmlTags) -> None:
        self._tags = tags
        self._last_tag = tags.call_end or tags.closer
        ends = [tags.value_end, tags.padding + tags.value_end]
        self._value_ends = Markers(ends)
        # What follows a value whose closing tag the model forgot.
        unclosed = [tags.padding + self._last_tag, tags.padding and tags.padding + tags.key_start]
        self._possible_ends = Markers(ends + unclosed)

    def read(self, cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
        has_called = False
        while (yield from self._read_call(cursor, writer, names)):
            has_called = True
            yield from cursor.space()
        return has_called

    def _read_call(self, cursor: Cursor, writer: CallWriter, names: Names) -> Reading[bool]:
        tags = self._tags
        if not (yield from cursor.accept(tags.name_start)):
            return False
        name = (yield from cursor.word(KEY)).strip()
        if not name or (names is not None and name not in names) or not (yield from _accept(cursor, tags.name_end)):
            return False
        # With no tag after it, a name may be unfinished, or be the words of a sentence.
        if not tags.name_end and not (NAME.fullmatch(name) and (yield from cursor.peek())):
            return False
        if (following := (yield from self._next(cursor))) is None:
            return False
        cursor.take()
        writer.begin_call(name)
        writer.add_arguments("{")
        types = writer.parameter_types(name)
        keys: set[str] = set()
        while (key := following.key) is not None:
            writer.add_arguments(f"{', ' if keys else ''}{quoted(key)}: ")
            keys.add(key)
            branches = types.of(key)
            if tags.typed_key_end:
                branches = [branch for branch in ANY_VALUE if (branch["type"] != "string") == following.is_typed]
            value = BareValue(branches, writer.add_arguments)
            following = yield from self._read_value(cursor, value, None if writer.is_constrained else types, keys)
            value.finish()
        writer.add_arguments("}")
        return True

    def _next(self, cursor: Cursor) -> Reading[_Next | None]:
        """Reads what may follow a name or a value. None, if something else follows."""
        tags = self._tags
        yield from cursor.space()
        if (yield from cursor.accept(tags.key_start)):
            key = (yield from cursor.word(KEY)).strip()
            if (yield from _accept(cursor, tags.key_end)):
                return _Next(key)
            if tags.typed_key_end and (yield from cursor.accept(tags.typed_key_end)):
                return _Next(key, is_typed=True)
            has_ended = yield from cursor.ends_within(*tags.key_end.split(GAP), tags.typed_key_end)
        else:
            has_ended = (
                (bool(tags.call_end) and (yield from cursor.accept(tags.call_end)))
                or (yield from cursor.sees(tags.closer))
                or (yield from cursor.ends_within(tags.key_start, tags.call_end, tags.closer))
            )
        return _Next() if has_ended else None

    def _read_value(
        self, cursor: Cursor, value: BareValue, types: ParameterTypes | None, keys: set[str]
    ) -> Reading[_Next]:
        """A tag ends the value only if the rest of a call follows it. With `types`, the closing tag may be missing."""
        yield from cursor.accept(self._tags.padding)
        cursor.take()
        ends = self._value_ends if types is None else self._possible_ends
        while marker := (yield from cursor.until(ends, value.add, drops_cut_marker=True)):
            if types is None or marker.endswith(self._tags.value_end):
                following = yield from self._next(cursor)
            else:
                cursor.hold(marker)
                cursor.put_back()
                following = yield from self._next_without_closing_tag(cursor, types, keys)
                if following is None:
                    cursor.put_back()
                    yield from cursor.accept(marker, lambda _: None)
            if following is not None:
                cursor.take()
                return following
            value.add(marker)
            cursor.put_back()
        return _Next()

    def _next_without_closing_tag(self, cursor: Cursor, types: ParameterTypes, keys: set[str]) -> Reading[_Next | None]:
        """Only a parameter that the tool still lacks counts, or the end of a call that no text follows."""
        following = yield from self._next(cursor)
        if following is None or following.key is not None:
            return following if following and following.key not in keys and types.lists(str(following.key)) else None
        if not (yield from _accept(cursor, GAP + self._tags.closer + GAP)):
            return None
        return following if (yield from cursor.sees(self._tags.opener)) or not (yield from cursor.peek()) else None


def _accept(cursor: Cursor, tags: str) -> Reading[bool]:
    for index, tag in enumerate(tags.split(GAP)):
        if index:
            yield from cursor.space()
        if not (yield from cursor.accept(tag)):
            return False
    return True
