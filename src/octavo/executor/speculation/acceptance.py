"""The recent acceptance rate of draft tokens."""

from __future__ import annotations

# A sequence starts from the engine's rate, which weighs as much as this many draft tokens of its own.
_PRIOR_WEIGHT = 3
_SEQUENCE_DECAY, _ENGINE_DECAY = 0.93, 0.99


class Acceptance:
    def __init__(self, prior: Acceptance | float) -> None:
        """The engine's starts from a number, and a sequence's from the engine's."""
        self._prior = prior
        self._hits = self._tries = 0.0

    @property
    def rate(self) -> float:
        prior = self._prior.rate if isinstance(self._prior, Acceptance) else self._prior
        return (self._hits + _PRIOR_WEIGHT * prior) / (self._tries + _PRIOR_WEIGHT)

    def record(self, is_right: bool) -> None:
        decay = _ENGINE_DECAY
        if isinstance(self._prior, Acceptance):
            self._prior.record(is_right)
            decay = _SEQUENCE_DECAY
        self._hits = self._hits * decay + is_right
        self._tries = self._tries * decay + 1
