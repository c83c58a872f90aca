"""Help with a misspelt name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_LONG_NAME = 11


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that suggests the nearest known name. Empty if none is near."""
    # A name may come from a request, and comparing takes time in proportion to its length.
    nearest = difflib.get_close_matches(name[:100].lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is all but sure to stand for. It is far stricter than `did_you_mean`.

    Case and separators aside, the two differ by one slip of the hand, or by two if the known name is long.
    """
    letters = _letters(name[:100])
    targets = {_letters(target): target for target in known}
    for slips in range(3):
        for target, spelling in targets.items():
            if (slips < 2 or len(target) >= _LONG_NAME) and _is_within(letters, target, slips):
                return spelling
    return None


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _is_within(one: str, other: str, slips: int) -> bool:
    """A slip adds, drops or changes a letter, or swaps two neighbours."""
    if not slips or abs(len(one) - len(other)) > slips:
        return one == other
    shared = next((at for at, letter in enumerate(one) if letter != other[at : at + 1]), len(one))
    one, other = one[shared:], other[shared:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, slips - 1) for rest in rests)
