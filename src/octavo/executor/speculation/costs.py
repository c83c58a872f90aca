"""What a step of some number of tokens costs on this machine, learnt from the steps that run."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import deque
from statistics import median_low

# Sizes within this ratio are pooled. Finer classes would have slopes that are mostly noise.
_CLASS_RATIO = 1.5
_SAMPLES_KEPT = 7
# With fewer samples, a class that looks dear may have met a pause, and is tried again.
_SAMPLES_TRUSTED = 2
# In steps. Contexts grow and machines get busy, so a size that is never chosen must get another chance.
_LIFETIME = 400
# A median of seven samples needs four to move.
_STEPS_PER_FIT = 4


class StepCosts:
    """A rising line through the medians of the classes of sizes.

    It need not be convex. In a model with experts, each of a step's first tokens reads weights of its own.
    """

    def __init__(self) -> None:
        self._step_count = 0
        # For each class: tokens, seconds and the step's number.
        self._samples: dict[int, deque[tuple[int, float, int]]] = {}
        self._medians: dict[int, tuple[int, float]] = {}
        self._changed: set[int] = set()
        self._sizes = [0]
        self._seconds = [0.0]

    def record(self, token_count: int, seconds: float) -> None:
        self._step_count += 1
        size_class = int(math.log(token_count, _CLASS_RATIO))
        if (samples := self._samples.get(size_class)) is None:
            samples = self._samples[size_class] = deque(maxlen=_SAMPLES_KEPT)
        samples.append((token_count, seconds, self._step_count))
        self._changed.add(size_class)
        if len(samples) < _SAMPLES_KEPT or not self._step_count % _STEPS_PER_FIT:
            self._fit()

    def estimate(self, token_count: float) -> float:
        """Seconds, or 0 before any step. Sizes outside those measured look cheap, so that they get measured."""
        sizes, seconds = self._sizes, self._seconds
        if len(sizes) == 1 or (len(sizes) == 2 and token_count >= sizes[1]):
            return seconds[-1]
        high = min(bisect_left(sizes, token_count, 1), len(sizes) - 1)
        slope = (seconds[high] - seconds[high - 1]) / (sizes[high] - sizes[high - 1])
        return seconds[high] + slope * (token_count - sizes[high])

    def least_slope(self, token_count: int, most_added: int) -> float:
        """The fewest seconds that each token costs, if up to `most_added` join a step."""
        cost, end = self.estimate(token_count), token_count + most_added
        slope = (self.estimate(end) - cost) / most_added
        for index in range(bisect_right(self._sizes, token_count), bisect_left(self._sizes, end)):
            slope = min(slope, (self._seconds[index] - cost) / (self._sizes[index] - token_count))
        return slope

    def _fit(self) -> None:
        for size_class in self._changed:
            sizes, times, _ = zip(*self._samples[size_class], strict=True)
            self._medians[size_class] = (median_low(sizes), median_low(times))
        self._changed.clear()
        self._sizes, self._seconds = sizes_so_far, seconds = [0], [0.0]
        is_trusted = [True]
        for size_class in sorted(self._samples):
            samples = self._samples[size_class]
            if samples[-1][2] + _LIFETIME < self._step_count:
                del self._samples[size_class], self._medians[size_class]
                continue
            size, time = self._medians[size_class]
            while len(seconds) > 2 and not is_trusted[-1] and _is_above(sizes_so_far, seconds, size, time):
                del sizes_so_far[-1], seconds[-1], is_trusted[-1]
            sizes_so_far.append(size)
            seconds.append(time)
            is_trusted.append(len(samples) >= _SAMPLES_TRUSTED)
        # More tokens never cost less.
        for index in reversed(range(1, len(seconds) - 1)):
            seconds[index] = min(seconds[index], seconds[index + 1])


def _is_above(sizes: list[int], seconds: list[float], size: int, time: float) -> bool:
    """Whether the last point lies above the line from the one before it to the new one."""
    return (seconds[-1] - seconds[-2]) * (size - sizes[-2]) > (time - seconds[-2]) * (sizes[-1] - sizes[-2])
