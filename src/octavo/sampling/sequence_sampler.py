"""The sampling state of one sequence."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from octavo.ops.draws import Bias, Draw
from octavo.sampling.penalties import PenaltyTable
from octavo.sampling.random_stream import uniform
from octavo.sampling_params import SamplingParams


class SequenceSampler:
    def __init__(
        self, params: SamplingParams, prompt_token_ids: list[int], seed: int, end_token_ids: Collection[int]
    ) -> None:
        self.params = params
        self.output_token_ids: list[int] = []
        self._seed = seed
        self._penalties = PenaltyTable(params, prompt_token_ids) if PenaltyTable.is_needed(params) else None
        banned = np.array(sorted(end_token_ids) if params.min_tokens else [], np.int32)
        self._ban_on_ending = Bias(banned, np.full(len(banned), -np.inf, np.float32))

    def next_draw(self, row: int) -> Draw:
        params, made = self.params, len(self.output_token_ids)
        return Draw(
            row,
            params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            uniform(self._seed, made) if params.temperature else 0.0,
            self._ban_on_ending if made < params.min_tokens else None,
            None if self._penalties is None else self._penalties.current(),
        )

    def accept(self, token_id: int) -> None:
        self.output_token_ids.append(token_id)
        if self._penalties is not None:
            self._penalties.add(token_id)
