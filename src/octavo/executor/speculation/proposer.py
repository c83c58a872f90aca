"""What the director asks of a source of guesses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import Chunk


@dataclass(slots=True)
class Offer:
    """A sequence that could guess in this step."""

    chunk: Chunk
    sampler: SequenceSampler
    # For each guess, the chance that it is right if those before it are.
    chances: list[float]
    # Seconds that this step is charged if the sequence guesses at all.
    entry_cost: float = 0.0
    # How many guesses to make.
    length: int = 0


class Proposer(Protocol):
    """Nothing that it does can change an answer."""

    def offer(self, chunk: Chunk, sampler: SequenceSampler, limit: int) -> Offer:
        """For a chunk that holds the sequence's last token."""

    def cost(self, depth: int, token_count: int) -> float:
        """Seconds to make that many guesses, of which the longest run has `depth`."""

    def probe(self, offers: Sequence[Offer], step_cost: float) -> None:
        """No guess seems to pay. This may give an offer a length anyway, to learn whether that is still so."""

    def propose(self, offers: Sequence[Offer]) -> list[list[int]]:
        """For each, at most `length` tokens."""

    def learn(self, sequence_id: int, draft_count: int, accepted_count: int) -> None: ...

    def release(self, sequence_id: int) -> None: ...
