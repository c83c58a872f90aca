"""Help with a misspelt name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known name. Empty if none is near."""
    # A name may come from a request, and comparing takes time in proportion to its length.
    nearest = difflib.get_close_matches(name[:100].lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""
