"""How many prompt tokens a step may take: what its size allows, and beside a stream, what fits the gap."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import PromptLoad

# Fewer would save no time, since the weights are read once a step whatever its size.
_FEWEST_PROMPT_TOKENS = 16
# In any model, a token's products cost at least as much as its attention to this many others.
_CHEAPEST_PRODUCTS = 256
_STEPS_KEPT = 2


class PromptCosts:
    """What a token cost in the last steps that read a prompt.

    A step's fixed cost is counted among its tokens, so an estimate is high at first and converges in a few steps.
    """

    def __init__(self) -> None:
        # Seconds a token, and the mean position.
        self._steps: deque[tuple[float, float]] = deque(maxlen=_STEPS_KEPT)

    def record(self, load: PromptLoad, seconds: float) -> None:
        self._steps.append((seconds / load.token_count, load.mean_position))

    def estimate(self, position: int) -> float:
        """Seconds a token, at most. Deeper than was measured, it supposes that attention was all it could be."""
        estimates = (
            seconds * max(1.0, (position + _CHEAPEST_PRODUCTS) / (measured + _CHEAPEST_PRODUCTS))
            for seconds, measured in self._steps
        )
        return max(estimates, default=math.inf)


class StepBudget:
    """Each running sequence always gets one token. This divides the remaining ones."""

    def __init__(self, token_count: int, running: Iterable[Sequence], costs: PromptCosts, gap: float) -> None:
        """`gap` is the seconds that a step beside a stream should take, or 0 for any."""
        self._running = list(running)
        self._costs = costs
        self._gap = gap
        self.spare_tokens = token_count - len(self._running)
        # What the gap leaves for prompts, and the tokens that they get regardless. Found when first needed.
        self._seconds: float | None = None
        self._sure_tokens = 0
        self._prompt_tokens = self._position_sum = 0
        self._has_overrun = False

    def allow(self, position: int) -> int:
        """The most spare tokens that a chunk from `position` may take."""
        seconds = self._seconds_left()
        if seconds == math.inf:
            return max(0, self.spare_tokens)
        cost = self._costs.estimate(position)
        fitting = self.spare_tokens if seconds >= cost * self.spare_tokens else int(seconds / cost)
        return max(0, min(self.spare_tokens, max(fitting, self._sure_tokens)))

    def take_overrun(self) -> bool:
        """Whether a chunk that cannot be cut may take more than it is allowed. One in each step may."""
        is_first, self._has_overrun = not self._has_overrun, True
        return is_first

    def spend(self, position: int, count: int) -> None:
        self.spare_tokens -= count
        self._prompt_tokens += count
        self._position_sum += count * position
        if (seconds := self._seconds_left()) != math.inf:
            self._seconds = max(0.0, seconds - count * self._costs.estimate(position))
            self._sure_tokens -= count

    def load(self) -> PromptLoad | None:
        if not self._prompt_tokens:
            return None
        token_count = self._prompt_tokens + len(self._running)
        return PromptLoad(token_count, self._position_sum / self._prompt_tokens)

    def _seconds_left(self) -> float:
        if self._seconds is None:
            decoding = [sequence for sequence in self._running if sequence.is_decoding]
            if self._gap and any(sequence.is_streamed for sequence in decoding):
                self._seconds = max(0.0, self._gap - len(decoding) * self._costs.estimate(0))
                # Where the streams alone fill the gap, prompts still get half of the step.
                self._sure_tokens = max(_FEWEST_PROMPT_TOKENS, len(decoding))
            else:
                self._seconds = math.inf
        return self._seconds
