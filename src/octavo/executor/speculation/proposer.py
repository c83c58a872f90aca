"""What the speculator asks of a source of draft tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from octavo.errors import GenerationError
from octavo.ops.sample_request import SampleRequest
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk


@dataclass(slots=True)
class DraftCandidate:
    """A sequence that could have draft tokens in this step."""

    chunk: Chunk
    sampler: SequenceSampler
    # For each draft token, the chance that it is right if those before it are.
    chances: list[float]
    # Seconds that this step is charged if the sequence has any draft token.
    entry_cost: float = 0.0
    # How many draft tokens to propose.
    length: int = 0


class Proposer(Protocol):
    """Nothing that it does can change an answer."""

    def assess(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> DraftCandidate:
        """For a chunk that holds the sequence's last token."""

    def cost(self, depth: int, token_count: int) -> float:
        """Seconds to propose that many tokens, of which the longest run has `depth`."""

    def probe(self, candidates: Sequence[DraftCandidate], step_cost: float) -> None:
        """No draft seems to pay. This may give a candidate a length anyway, to learn whether that is still so."""

    def propose(self, candidates: Sequence[DraftCandidate]) -> list[list[int]]:
        """For each, at most `length` tokens."""

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None: ...

    def release(self, sequence_id: int) -> None: ...


def draft_sample_request(sampler: SequenceSampler, row: int) -> SampleRequest:
    """The target's own sample request, with its random number, so that the two agree wherever their odds do."""
    try:
        return sampler.next_sample_request(row)
    except GenerationError:
        # The speculator cuts the draft here.
        return SampleRequest(row)
