"""Proposes that a sequence goes on as it did the last time that it ended in the same tokens."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.executor.speculation.acceptance import Acceptance
from octavo.executor.speculation.proposer import DraftCandidate
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk

# A longer match is likelier to go on, so each class of lengths has its own rate. The last holds all longer ones.
_CLASS_OF_LENGTH = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5)
_FIRST_RATES = (0.2, 0.35, 0.5, 0.6, 0.75, 0.85)


class NgramIndex:
    """Finds an earlier position with the same ending, in constant time a token."""

    def __init__(self, token_ids: list[int], shortest: int, longest: int) -> None:
        self.token_ids = token_ids.copy()
        self._lengths = range(longest, shortest - 1, -1)
        # By an n-gram's hash, the position after its latest use. A collision only makes a poor draft.
        self._positions: dict[int, int] = {}
        for length in self._lengths:
            ngrams = zip(*(token_ids[offset:-1] for offset in range(length)), strict=False)
            self._positions.update(zip(map(hash, ngrams), range(length, len(token_ids)), strict=True))
        # The `match_length` tokens before `_source` are also the last ones.
        self._source = self.match_length = 0
        self._look_up()

    def append(self, token_id: int) -> bool:
        """Whether it is the token that would have been proposed."""
        is_right = self.match_length > 0 and self.token_ids[self._source] == token_id
        self._source, self.match_length = (self._source + 1, self.match_length + 1) if is_right else (0, 0)
        self.token_ids.append(token_id)
        self._look_up()
        return is_right

    def propose(self, count: int) -> list[int]:
        if not self.match_length:
            return []
        drafts = self.token_ids[self._source : self._source + count]
        # A match that runs into the end is a loop.
        return (drafts * -(-count // len(drafts)))[:count] if count else []

    def _look_up(self) -> None:
        """A match that still holds gives way only to a longer one."""
        end = len(self.token_ids)
        for length in self._lengths:
            if length <= end:
                key = hash(tuple(self.token_ids[-length:]))
                position = self._positions.get(key, end)
                if length > self.match_length and position < end:
                    self._source, self.match_length = position, length
                self._positions[key] = end


class NgramProposer:
    """It sees what it would have proposed for every token, so it learns its rates without spending a step on them."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = (shortest, longest)
        self._acceptances = [Acceptance(rate) for rate in _FIRST_RATES]
        self._sequences: dict[int, tuple[NgramIndex, list[Acceptance]]] = {}

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        if chunk.sequence_id not in self._sequences:
            index = NgramIndex(sampler.prompt_token_ids, *self._lengths)
            self._sequences[chunk.sequence_id] = (index, [Acceptance(shared) for shared in self._acceptances])
        index, acceptances = self._sequences[chunk.sequence_id]
        for token_id in sampler.output_token_ids[len(index.token_ids) - len(sampler.prompt_token_ids) :]:
            length = index.match_length
            is_right = index.append(token_id)
            if length:
                acceptances[_class_of(length)].record(is_right)
        if not index.match_length:
            return DraftCandidate(chunk, sampler, [])
        rates = [acceptance.rate for acceptance in acceptances]
        return DraftCandidate(
            chunk, sampler, [rates[_class_of(index.match_length + offset)] for offset in range(limit)]
        )

    def cost(self, depth: int, token_count: int) -> float:
        return 0.0

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        """There is nothing to find out."""

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        return [self._sequences[candidate.chunk.sequence_id][0].propose(candidate.length) for candidate in candidates]

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None:
        """The next call of `assess` learns from the tokens themselves."""

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)


def _class_of(match_length: int) -> int:
    return _CLASS_OF_LENGTH[min(match_length, len(_CLASS_OF_LENGTH) - 1)]
