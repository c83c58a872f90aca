"""The repetition, presence and frequency penalties of one sequence."""

from __future__ import annotations

import copy

import numpy as np

from octavo.ops.sample_request import Penalties
from octavo.sampling_params import SamplingParams


class PenaltyTable:
    """One entry for each distinct token, updated in constant time."""

    def __init__(self, params: SamplingParams, prompt_token_ids: list[int]) -> None:
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        # The sampler works in float32, where a smaller factor would be zero.
        self._repetition = max(params.repetition_penalty, 1e-30)
        # Only the repetition penalty looks at the prompt.
        seen = dict.fromkeys(prompt_token_ids) if self._repetition != 1 else {}
        self._indices = {token_id: index for index, token_id in enumerate(seen)}
        self._counts: dict[int, int] = {}
        self._token_ids = np.array([*seen, 0], np.int32)
        self._values = np.zeros(len(self._token_ids), np.float32)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def copy(self) -> PenaltyTable:
        other = copy.copy(self)
        other._indices, other._counts = self._indices.copy(), self._counts.copy()
        other._token_ids, other._values = self._token_ids.copy(), self._values.copy()
        return other

    def add(self, token_id: int) -> None:
        index = self._indices.setdefault(token_id, len(self._indices))
        if index == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * index)
            self._values = np.resize(self._values, 2 * index)
        self._counts[token_id] = count = self._counts.get(token_id, 0) + 1
        self._token_ids[index] = token_id
        self._values[index] = self._presence + self._frequency * count

    def current(self) -> Penalties:
        size = len(self._indices)
        return Penalties(self._token_ids[:size], self._values[:size], self._repetition)
