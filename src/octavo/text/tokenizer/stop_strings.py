"""Finds stop strings, and their beginnings, in a time that hardly grows with their number."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """Among sorted strings, those that begin with a text come right after it."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(stops)
        self._initials = {stop[0] for stop in self._sorted}
        self._finals = {stop[-1] for stop in self._sorted}
        # Each string reversed. One that ends with another stop string is left out, since the shorter also matches.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in self._sorted):
            if not self._endings or not ending.startswith(self._endings[-1]):
                self._endings.append(ending)

    def first_match(self, window: str, old_length: int) -> tuple[int, int] | None:
        """Start and end of the match that ends first after `old_length`. Of several, the longest."""
        for last in range(old_length, len(window)):
            if window[last] in self._finals:
                backwards = window[last::-1]
                position = bisect_right(self._endings, backwards)
                if position and backwards.startswith(self._endings[position - 1]):
                    end = last + 1
                    return end - max(len(stop) for stop in self._sorted if window.endswith(stop, 0, end)), end
        return None

    def possible_start(self, window: str) -> int:
        """Where the longest end of the text starts that could still become a stop string."""
        for start, character in enumerate(window):
            if character in self._initials:
                tail = window[start:]
                position = bisect_right(self._sorted, tail)
                if position < len(self._sorted) and self._sorted[position].startswith(tail):
                    return start
        return len(window)
