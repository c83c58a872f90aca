"""Gives each sequence the drafts of look-up or of a draft head, whichever promises more tokens a second."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.proposer import DraftCandidate, Proposer
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk


class CombinedProposer:
    def __init__(self, look_up: Proposer, head: Proposer, costs: StepCosts) -> None:
        """`costs` are those of the model's steps. `look_up` costs nothing, and needs no probes."""
        self._look_up = look_up
        self._head = head
        self._costs = costs
        self._sources: dict[int, Proposer] = {}
        # For this step's sequences whose drafts would come from the head, the length that is best for each alone.
        self._head_lengths: dict[int, int] = {}

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        looked_up, predicted = (source.assess(chunk, sampler, limit) for source in (self._look_up, self._head))
        rate, length = self._find_best(looked_up, self._look_up)
        head_rate, head_length = self._find_best(predicted, self._head)
        if not predicted.chances or (length and rate >= head_rate):
            self._sources[chunk.sequence_id] = self._look_up
            return looked_up
        self._sources[chunk.sequence_id] = self._head
        if head_length:
            self._head_lengths[chunk.sequence_id] = head_length
        # With no chance it is never chosen, but it can be probed.
        predicted.chances = predicted.chances[:head_length] or [0.0]
        return predicted

    def cost(self, depth: int, token_count: int) -> float:
        """As if the head's tokens came first."""
        lengths = self._head_lengths.values()
        return self._head.cost(min(depth, max(lengths)), min(token_count, sum(lengths))) if lengths else 0.0

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        self._head_lengths.clear()
        if own := self._select(candidates, self._head):
            self._head.probe(own, step_cost)

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        self._head_lengths.clear()
        drafts: dict[int, list[int]] = {}
        for source in (self._look_up, self._head):
            if own := self._select(candidates, source):
                drafts.update(zip((each.chunk.sequence_id for each in own), source.propose(own), strict=True))
        return [drafts[candidate.chunk.sequence_id] for candidate in candidates]

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None:
        self._sources[sequence_id].learn(sequence_id, draft_count, accepted_count)

    def release(self, sequence_id: int) -> None:
        self._sources.pop(sequence_id, None)
        self._head_lengths.pop(sequence_id, None)
        self._look_up.release(sequence_id)
        self._head.release(sequence_id)

    def _select(self, candidates: Sequence[DraftCandidate], source: Proposer) -> list[DraftCandidate]:
        return [candidate for candidate in candidates if self._sources[candidate.chunk.sequence_id] is source]

    def _find_best(self, candidate: DraftCandidate, source: Proposer) -> tuple[float, int]:
        """The most tokens a second that the sequence could make alone, and the length that gives them."""
        if not (plain_cost := self._costs.estimate(1)):
            return 0.0, 0
        best, expected, chance = (1 / plain_cost, 0), 1.0, 1.0
        for length, next_chance in enumerate(candidate.chances, 1):
            chance *= next_chance
            expected += chance
            rate = expected / (self._costs.estimate(1 + length) + source.cost(length, length))
            if rate > best[0]:
                best = rate, length
        return best
