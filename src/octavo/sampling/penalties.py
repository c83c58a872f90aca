"""The repetition, presence and frequency penalties of one sequence."""

from __future__ import annotations

import copy
from collections import deque

import numpy as np

from octavo.ops.sample_request import Penalties
from octavo.sampling_params import SamplingParams


class PenaltyTable:
    """One entry for each distinct token, updated in constant time."""

    def __init__(self, params: SamplingParams, prompt_token_ids: list[int]) -> None:
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        # The sampler works in float32, where a smaller factor would be zero.
        self._repetition = max(params.repetition_penalty, 1e-30)
        self._last_n = params.penalty_last_n
        self._recent: deque[int] = deque()
        # Without a limit, only the repetition penalty looks at the prompt.
        seen = dict.fromkeys(prompt_token_ids) if self._repetition != 1 and self._last_n is None else {}
        self._indices = {token_id: index for index, token_id in enumerate(seen)}
        self._counts: dict[int, int] = {}
        self._token_ids = np.array([*seen, 0], np.int32)
        self._values = np.zeros(len(self._token_ids), np.float32)
        for token_id in prompt_token_ids[-self._last_n :] if self._last_n else ():
            self.add(token_id)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        has_penalty = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        return bool(has_penalty) and params.penalty_last_n != 0

    def copy(self) -> PenaltyTable:
        other = copy.copy(self)
        other._indices, other._counts, other._recent = self._indices.copy(), self._counts.copy(), self._recent.copy()
        other._token_ids, other._values = self._token_ids.copy(), self._values.copy()
        return other

    def add(self, token_id: int) -> None:
        index = self._indices.setdefault(token_id, len(self._indices))
        if index == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * index)
            self._values = np.resize(self._values, 2 * index)
        self._token_ids[index] = token_id
        self._count(token_id, 1)
        if self._last_n is not None:
            self._recent.append(token_id)
            if len(self._recent) > self._last_n:
                self._forget(self._recent.popleft())

    def current(self) -> Penalties:
        size = len(self._indices)
        return Penalties(self._token_ids[:size], self._values[:size], self._repetition)

    def _count(self, token_id: int, change: int) -> None:
        self._counts[token_id] = count = self._counts.get(token_id, 0) + change
        self._values[self._indices[token_id]] = self._presence + self._frequency * count

    def _forget(self, token_id: int) -> None:
        self._count(token_id, -1)
        if not self._counts[token_id]:
            # The last entry takes its place.
            index, last = self._indices[token_id], len(self._indices) - 1
            self._token_ids[index], self._values[index] = self._token_ids[last], self._values[last]
            self._indices[int(self._token_ids[index])] = index
            del self._indices[token_id], self._counts[token_id]
