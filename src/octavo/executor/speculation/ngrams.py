"""Proposes that a sequence goes on as it did the last time that it ended in the same tokens."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from octavo.executor.speculation.proposer import DraftCandidate
from octavo.executor.speculation.replies import EarlierReplies
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk

# It ends an earlier reply, and lies outside every vocabulary, so no draft goes past it.
_END = chr(sys.maxunicode)
# Of the prompt before an earlier reply, so that the reply's start can be found.
_LEAD_TOKENS = 8
# A match this long is a passage that is being copied. After an edit, the copy is likely to go on from near its end.
_COPY_LENGTH = 12
_EDIT_TOKENS = 32
_RESUMING_BONUS = 2
# A longer match is likelier to go on, so each class of lengths has its own rate. The last holds all longer ones.
_CLASS_OF_LENGTH = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 6)
_FIRST_RATES = (0.13, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)
# The first rate weighs as much as this many tokens of the sequence's own.
_PRIOR_WEIGHT = 12
_DECAY = 0.97
# A sequence that had no drafts for long learns from only its last tokens.
_MOST_REPLAYED = 64


def _spell(token_ids: Iterable[int]) -> str:
    """One character for each token. An id that is too large for that only makes a poor draft."""
    return "".join([chr(token_id % sys.maxunicode) for token_id in token_ids])


class NgramFinder:
    """Finds an earlier position with the same ending.

    It searches a string, and only after a wrong guess. That costs far less than attention over the same tokens, and
    an index would take a hundred times the memory.
    """

    def __init__(self, token_ids: Iterable[int], shortest: int, longest: int, earlier: str = "") -> None:
        self._text = earlier + _spell(token_ids)
        self._shortest, self._longest = shortest, longest
        # The `match_length` tokens before `_source` are also the last ones.
        self._source = self.match_length = 0
        # Where the last copy broke off.
        self._copy_end = 0
        self._is_resuming = False
        self._search()

    @property
    def strength(self) -> int:
        """The match's length, with a bonus if it takes up a copy that broke off. 0 with no match."""
        return self.match_length + _RESUMING_BONUS * self._is_resuming

    def append(self, token_id: int) -> bool:
        """Whether it is the token that would have been proposed."""
        token = chr(token_id % sys.maxunicode)
        is_right = self.match_length > 0 and self._text[self._source] == token
        self._text += token
        if is_right:
            self._source += 1
            self.match_length += 1
        else:
            if self.match_length >= _COPY_LENGTH:
                self._copy_end = self._source
            self._search()
        return is_right

    def propose(self, count: int) -> list[int]:
        if not self.match_length or not count:
            return []
        drafts = self._text[self._source : self._source + count]
        # A match that runs into the end is a loop.
        return list(map(ord, (drafts * -(-count // len(drafts)))[:count].partition(_END)[0]))

    def _search(self) -> None:
        """The longest match. Of equal ones, the first after the last copy, or else the latest."""
        text, source, length = self._text, len(self._text) - 1, 0
        for wanted in range(self._shortest, min(self._longest, source) + 1):
            # A longer match ends no later than the latest of the shorter ones.
            if (start := text.rfind(text[-wanted:], 0, source)) < 0:
                break
            source, length = start + wanted, wanted
        self._is_resuming = False
        if length and self._copy_end:
            end = min(self._copy_end + _EDIT_TOKENS, len(text) - 1)
            if (start := text.find(text[-length:], max(0, self._copy_end - length), end)) >= 0:
                source, self._is_resuming = start + length, True
        self._source, self.match_length = source, length


class _Rates:
    """How often a sequence's matches went on. No other sequence has a part in them, so they tell nothing of one."""

    def __init__(self) -> None:
        self.of_class = list(_FIRST_RATES)
        self._hits = [0.0] * len(_FIRST_RATES)
        self._tries = [0.0] * len(_FIRST_RATES)

    def record(self, match_length: int, is_right: bool) -> None:
        own = _CLASS_OF_LENGTH[min(match_length, len(_CLASS_OF_LENGTH) - 1)]
        hits = self._hits[own] = self._hits[own] * _DECAY + is_right
        tries = self._tries[own] = self._tries[own] * _DECAY + 1
        self.of_class[own] = (hits + _PRIOR_WEIGHT * _FIRST_RATES[own]) / (tries + _PRIOR_WEIGHT)

    def list_chances(self, match_length: int, count: int) -> list[float]:
        rates = self.of_class
        chances = [rates[own] for own in _CLASS_OF_LENGTH[match_length : match_length + count]]
        return chances + rates[-1:] * (count - len(chances))


@dataclass(slots=True)
class _Context:
    rates: _Rates
    finder: NgramFinder
    # The tokens of the output that the finder has.
    known_count: int


class NgramProposer:
    """It sees what it would have proposed for every token, so it learns its rates without spending a step on them."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = (shortest, longest)
        self._contexts: dict[int, _Context] = {}
        self._replies = EarlierReplies()
        # The sequences whose replies will be kept, each with its scope.
        self._followed: dict[int, tuple[bytes, SequenceSampler]] = {}

    def follow(self, chunk: Chunk, sampler: SequenceSampler) -> None:
        """Keep the reply for its scope once it has ended. Unlike `assess`, this searches nothing."""
        self._followed[chunk.sequence_id] = chunk.draft_scope, sampler

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        output, context = sampler.output_token_ids, self._contexts.get(chunk.sequence_id)
        if context is None or len(output) - context.known_count > 2 * _MOST_REPLAYED:
            count = max(0, len(output) - _MOST_REPLAYED)
            earlier = self._replies.read(chunk.draft_scope) if chunk.draft_scope else ""
            finder = NgramFinder(sampler.prompt_token_ids + output[:count], *self._lengths, earlier)
            context = self._contexts[chunk.sequence_id] = _Context(_Rates(), finder, count)
        finder, rates = context.finder, context.rates
        for token_id in output[context.known_count :]:
            strength = finder.strength
            is_right = finder.append(token_id)
            if strength:
                rates.record(strength, is_right)
        context.known_count = len(output)
        chances = rates.list_chances(finder.strength, limit) if finder.match_length else []
        return DraftCandidate(chunk, sampler, chances)

    def cost(self, depth: int, token_count: int) -> float:
        return 0.0

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        """There is nothing to find out."""

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        return [self._contexts[own.chunk.sequence_id].finder.propose(own.length) for own in candidates]

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None:
        """The next call of `assess` learns from the tokens themselves."""

    def release(self, sequence_id: int) -> None:
        self._contexts.pop(sequence_id, None)
        if followed := self._followed.pop(sequence_id, None):
            scope, sampler = followed
            reply = _spell(sampler.prompt_token_ids[-_LEAD_TOKENS:] + sampler.output_token_ids)
            self._replies.add(scope, reply + _END)
