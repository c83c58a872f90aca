"""Prepares a reply's content or reasoning for the user."""

from __future__ import annotations

from octavo.text.parsers.cursor import Cursor, Markers, Reading


class ShownText:
    """Text for the user, less the hidden tokens. Space at its end waits until more text follows."""

    def __init__(self, hidden: Markers | None) -> None:
        self.trims_start = False
        self._has_started = False
        self._break = ""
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

    def begin_paragraph(self) -> None:
        if self._has_started:
            self._break = "\n\n"
            self._space.clear()

    def show_all(self) -> None:
        self._filter = None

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
            shown = self._break + "".join(self._space) + words
            self._ready.append(shown.lstrip() if self.trims_start and not self._has_started else shown)
            self._has_started, self._break = True, ""
            self._space.clear()
        self._space.append(text[len(words) :])
