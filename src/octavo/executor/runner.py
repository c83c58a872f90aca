"""Does one step's work on one device: the model, and then the sampler."""

from __future__ import annotations

import numpy as np

from octavo.config.rank import Place
from octavo.executor.forward import ForwardPass
from octavo.executor.model_io import Outcome, Work
from octavo.models.interface import Model
from octavo.ops.interface import Ops, Value

# A prompt's logits exist only for this many positions at a time.
_SCORED_ROWS_AT_ONCE = 48


class Runner:
    """Every rank of the last stage ends up with all the logits, and takes its turn of the rows."""

    def __init__(self, model: Model, forward: ForwardPass, ops: Ops, place: Place) -> None:
        self._ops = ops
        self._forward = forward
        self._turn = slice(place.tensor_rank, None, place.tensor_size)
        self._head = None
        if place.is_last_stage:
            self._head = ops.program(lambda hidden, rows: model.head(ops.select_rows(hidden, rows)), 2)

    def run(self, work: Work) -> Outcome:
        outcome = Outcome()
        for prompt in work.admitted:
            self._forward.admit(prompt)
        try:
            if work.chunks:
                hidden = self._forward.run(work.batch, work.chunks, outcome.failures)
                if self._head is not None:
                    self._sample(hidden, work, outcome)
                    self._score(hidden, work, outcome)
        finally:
            for sequence_id in work.released:
                self._forward.release(sequence_id)
        return outcome

    def _sample(self, hidden: Value, work: Work, outcome: Outcome) -> None:
        if not work.sampled_count:
            return
        logits = self._logits(hidden, 0, work.sampled_count)
        draws, raw_rows = work.draws[self._turn], work.raw_rows[self._turn]
        if draws:
            outcome.token_ids = dict(zip([draw.row for draw in draws], self._ops.sample(logits, draws), strict=True))
        if raw_rows:
            table = self._ops.to_tensor(logits)
            outcome.raw_logits = {row: table[row] for row in raw_rows}
        drawn = [row for row in work.top_counts if outcome.token_ids.get(row, -1) >= 0]
        self._find_logprobs(logits, 0, [(row, outcome.token_ids[row], work.top_counts[row]) for row in drawn], outcome)

    def _score(self, hidden: Value, work: Work, outcome: Outcome) -> None:
        for start in range(0, len(work.scored), _SCORED_ROWS_AT_ONCE):
            queries = [(row, *asked) for row, asked in enumerate(work.scored[start : start + _SCORED_ROWS_AT_ONCE])]
            first_row = work.sampled_count + start
            self._find_logprobs(self._logits(hidden, first_row, len(queries)), first_row, queries[self._turn], outcome)

    def _logits(self, hidden: Value, first_row: int, count: int) -> Value:
        assert self._head is not None
        return self._head(hidden, np.arange(first_row, first_row + count, dtype=np.int32))

    def _find_logprobs(
        self, logits: Value, first_row: int, queries: list[tuple[int, int, int]], outcome: Outcome
    ) -> None:
        if queries:
            for (row, _, _), found in zip(queries, self._ops.logprobs(logits, queries), strict=True):
                outcome.logprobs[first_row + row] = found
