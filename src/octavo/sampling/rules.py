"""The parts of a request's sampling that are worked out once, before the engine's thread sees it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo.ops.sample_request import Bias
from octavo.sampling.grammar import Grammar
from octavo.sampling.thinking_budget import Thinking
from octavo.sampling_params import SamplingParams


class EndingBans:
    """The tokens that each ending of an output bans. A look-up costs about the length of one ending."""

    def __init__(self, banned_after: Mapping[tuple[int, ...], Iterable[int]]) -> None:
        # Reversed and sorted. Any ending that an output has is then a prefix of the entry found by bisection.
        self._endings = sorted(ending[::-1] for ending in banned_after)
        self._banned = [np.fromiter(banned_after[ending[::-1]], np.int32) for ending in self._endings]
        self._longest = max(map(len, self._endings))
        # For each entry, the index of the longest other entry that is a prefix of it, or -1.
        self._shorter: list[int] = []
        for index, ending in enumerate(self._endings):
            other = index - 1
            while other >= 0 and ending[: len(self._endings[other])] != self._endings[other]:
                other = self._shorter[other]
            self._shorter.append(other)

    def after(self, output: list[int]) -> Iterator[NDArray[np.int32]]:
        backwards = tuple(output[: -self._longest - 1 : -1])
        index = bisect_right(self._endings, backwards) - 1
        shared = 0
        for own, other in zip(backwards, self._endings[index], strict=False):
            if own != other:
                break
            shared += 1
        while index >= 0:
            if len(self._endings[index]) <= shared:
                yield self._banned[index]
            index = self._shorter[index]


@dataclass(frozen=True)
class TokenRules:
    """A request's sequences share these rules, and never change them."""

    bias: Bias | None = None
    allowed_bits: NDArray[np.int32] | None = None
    bans: EndingBans | None = None
    # At the start of the output. Each sequence follows a copy.
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    vocabulary_size: int = 0

    @classmethod
    def build(
        cls,
        params: SamplingParams,
        bad_sequences: Iterable[Iterable[int]],
        grammar: Grammar | None,
        vocabulary_size: int,
    ) -> TokenRules:
        """The last token of a bad sequence is banned where the output ends with the others."""
        by_ending: dict[tuple[int, ...], set[int]] = {}
        for *before, last in bad_sequences:
            by_ending.setdefault(tuple(before), set()).add(last)
        biases = {**(params.logit_bias or {}), **dict.fromkeys(by_ending.pop((), ()), -np.inf)}
        bias = Bias(np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)) if biases else None
        allowed = params.allowed_token_ids
        allowed_bits = None if allowed is None else bits_of(allowed, vocabulary_size)
        bans = EndingBans(by_ending) if by_ending else None
        return cls(bias, allowed_bits, bans, grammar, vocabulary_size=vocabulary_size)


def bits_of(token_ids: list[int], vocabulary_size: int) -> NDArray[np.int32]:
    allowed = np.zeros(vocabulary_size, bool)
    # A tokenizer may have tokens that the model lacks.
    allowed[[token_id for token_id in token_ids if token_id < vocabulary_size]] = True
    return pack_bits(allowed)


def pack_bits(allowed: NDArray[np.bool_]) -> NDArray[np.int32]:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)
