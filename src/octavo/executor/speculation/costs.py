"""What a step of some number of tokens costs on this machine, learnt from the steps that run."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import deque
from statistics import median_low

# Sizes within this ratio are pooled. Finer classes would have slopes that are mostly noise.
_CLASS_RATIO = 1.5
_SAMPLES_KEPT = 7
# In steps. Contexts grow and machines get busy, so a size that is never chosen must get another chance.
_LIFETIME = 400


class StepCosts:
    """A convex line under the medians of the classes of sizes."""

    def __init__(self) -> None:
        self._step_count = 0
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        # For each class: tokens, seconds, and the step that last measured it.
        self._medians: dict[int, tuple[int, float, int]] = {}
        self._sizes = [0]
        self._seconds = [0.0]

    def record(self, token_count: int, seconds: float) -> None:
        self._step_count += 1
        size_class = int(math.log(token_count, _CLASS_RATIO))
        samples = self._samples.setdefault(size_class, deque(maxlen=_SAMPLES_KEPT))
        samples.append((token_count, seconds))
        sizes, times = zip(*samples, strict=True)
        self._medians[size_class] = (median_low(sizes), median_low(times), self._step_count)
        for other, (_, _, step) in list(self._medians.items()):
            if step + _LIFETIME < self._step_count:
                del self._medians[other], self._samples[other]
        points = _lower_hull(sorted((size, time) for size, time, _ in self._medians.values()))
        self._sizes = [0, *(size for size, _ in points)]
        self._seconds = [0.0, *(time for _, time in points)]
        # More tokens never cost less.
        for index in reversed(range(1, len(points))):
            self._seconds[index] = min(self._seconds[index : index + 2])

    def estimate(self, token_count: float) -> float:
        """Seconds, or 0 before any step. Sizes outside those measured look cheap, so that they get measured."""
        sizes, seconds = self._sizes, self._seconds
        if len(sizes) == 1 or (len(sizes) == 2 and token_count >= sizes[1]):
            return seconds[-1]
        high = min(bisect_left(sizes, token_count, 1), len(sizes) - 1)
        slope = (seconds[high] - seconds[high - 1]) / (sizes[high] - sizes[high - 1])
        return seconds[high] + slope * (token_count - sizes[high])


def _lower_hull(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Cost is convex: flat while memory is the limit, and rising once arithmetic is. What lies above that is noise."""
    hull: list[tuple[int, float]] = []
    for size, time in points:
        while len(hull) > 1:
            (first_size, first_time), (last_size, last_time) = hull[-2:]
            if (last_time - first_time) * (size - first_size) < (time - first_time) * (last_size - first_size):
                break
            hull.pop()
        hull.append((size, time))
    return hull
