"""Ends a model's reasoning once it has taken a given number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Longer than any marker.
_KEPT_BYTES = 64
# A character has at most this many more bytes.
_TOKENS_TO_END_CHARACTER = 3


@dataclass(frozen=True)
class ThinkingBudget:
    """What a request's sequences share. Markers are matched as bytes, as the reply's parser matches them."""

    limit: int
    start: bytes
    end: bytes
    # Where reasoning is one of several channels: what starts a header, and the starts of the other channels' headers.
    channel_marker: bytes
    other_channels: Sequence[bytes]
    # The opener and the closer of a tool call, which some models make before they end their reasoning.
    call_tags: Sequence[tuple[bytes, bytes]]
    # For each rest of a text that may be forced, the tokens that begin it, longest first.
    next_tokens: Mapping[bytes, Sequence[int]]
    token_bytes: Callable[[int], bytes]


@dataclass(frozen=True)
class Thinking:
    """How far one sequence has come. It depends only on the sequence's tokens, so drafts cannot change an answer."""

    budget: ThinkingBudget
    phase: Literal["undecided", "reasoning", "answer"]
    # The last bytes of this phase.
    tail: bytes = b"\n"
    spent: int = 0
    # Of a call that is being written.
    closer: bytes = b""

    def after(self, token_id: int) -> Thinking:
        budget, phase, closer = self.budget, self.phase, self.closer
        if phase == "answer" and not budget.channel_marker:
            return self
        text = self.tail + budget.token_bytes(token_id)
        if phase == "reasoning" and budget.end in text:
            phase, text = "undecided" if budget.channel_marker else "answer", text.partition(budget.end)[2]
        if budget.channel_marker and (position := text.rfind(budget.channel_marker)) >= 0:
            phase, text = "undecided", text[position:]
        if phase == "undecided":
            text = text.lstrip()
            if text.startswith(budget.start):
                phase, text = "reasoning", b"\n" + text.removeprefix(budget.start)
            elif not budget.start.startswith(text):
                phase, text = "answer", b""
        elif closer and closer in text:
            closer, text = b"", text.partition(closer)[2]
        elif not closer:
            closer = next((closer for opener, closer in budget.call_tags if b"\n" + opener in text), b"")
        spent = self.spent + (self.phase == "reasoning")
        return replace(self, phase=phase, tail=text[-_KEPT_BYTES:], spent=spent, closer=closer)

    def forced_tokens(self, grammar_bits: NDArray[np.int32] | None) -> list[int]:
        """One of these must come next, if there are any. A grammar that admits none has left the reasoning itself."""

        def is_allowed(token_id: int) -> bool:
            return grammar_bits is None or bool(int(grammar_bits[token_id // 32]) >> token_id % 32 & 1)

        firsts = (next(filter(is_allowed, self.budget.next_tokens.get(text, ())), None) for text in self._due())
        return [token_id for token_id in firsts if token_id is not None]

    def _due(self) -> list[bytes]:
        """The texts of which one must come next."""
        budget = self.budget
        if self.spent < budget.limit or self.phase == "answer" or self.closer:
            return []
        if self.phase == "undecided":
            begun = self.tail.lstrip()
            return [header.removeprefix(begun) for header in budget.other_channels if header.startswith(begun)]
        if self.spent < budget.limit + _TOKENS_TO_END_CHARACTER and self.tail.decode(errors="replace")[-1:] == "\ufffd":
            return []
        rests = (budget.end[cut:] for cut in range(len(budget.end)) if self.tail.endswith(budget.end[:cut]))
        return [rest for rest in rests if rest in budget.next_tokens][-1:]
