"""Cuts a text or a pair to length, and keeps the special tokens around them, as Transformers does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from octavo.errors import InvalidRequestError


@dataclass(frozen=True)
class Truncation:
    # With the special tokens.
    total: int | None = None
    # For the first and the second text, without the special tokens.
    each: tuple[int | None, int | None] = (None, None)
    # The side that is cut.
    side: Literal["left", "right"] = "right"

    def may_cut(self, length: int) -> bool:
        return any(limit is not None and limit < length for limit in (self.total, *self.each))

    def kept_positions(self, owners: list[int | None]) -> list[int]:
        """`owners` says of each token which text it is from: 0, 1, or None for a special token."""
        special, *texts = ([at for at, owner in enumerate(owners) if owner == which] for which in (None, 0, 1))
        counts = [min(len(text), limit or len(text)) for text, limit in zip(texts, self.each, strict=True)]
        if self.total is not None and len(special) + sum(counts) > self.total:
            budget = self.total - len(special)
            if budget < sum(map(bool, counts)):
                raise InvalidRequestError(
                    f"truncate_prompt_tokens leaves no room for text beside the {len(special)} special tokens. "
                    "Raise it.",
                    "truncate_prompt_tokens",
                )
            # The longer text loses tokens first.
            shorter = int(counts[1] < counts[0])
            counts[shorter] = min(counts[shorter], budget // 2)
            counts[1 - shorter] = budget - counts[shorter]
        kept = special
        for text, count in zip(texts, counts, strict=True):
            kept += text[:count] if self.side == "right" else text[len(text) - count :]
        return sorted(kept)
