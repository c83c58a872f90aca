"""Does one step's work on one device: the model, and then the sampler."""

from __future__ import annotations

import numpy as np

from octavo.config.rank import ParallelRank
from octavo.executor.forward import ForwardPass
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.models.adapters import AdapterBank
from octavo.models.interface import Model
from octavo.ops.interface import Ops, Value

# A prompt's logits exist only for this many positions at a time.
_SCORED_ROWS_AT_ONCE = 48


class Runner:
    """Every rank of the last stage ends up with all the logits, and takes its turn of the rows."""

    def __init__(
        self, model: Model, forward: ForwardPass, ops: Ops, parallel_rank: ParallelRank, adapters: AdapterBank | None
    ) -> None:
        self._adapters = adapters
        self._ops = ops
        self._forward = forward
        self._turn = slice(parallel_rank.tensor_rank, None, parallel_rank.tensor_size)
        self._head = None
        if parallel_rank.is_last_stage:
            self._head = ops.program(lambda hidden, rows: model.head(ops.select_rows(hidden, rows)), 2)

    def run(self, model_input: ModelInput) -> ModelOutput:
        model_output = ModelOutput()
        for prompt in model_input.admitted:
            self._forward.admit(prompt)
        try:
            if model_input.encoding is not None:
                model_output.encoded = self._forward.encode(model_input.encoding)
            if model_input.chunks:
                hidden = self._forward.run(model_input.batch, model_input.chunks, model_output.failures)
                if self._head is not None:
                    self._sample(hidden, model_input, model_output)
                    self._score(hidden, model_input, model_output)
                if model_input.wants_hidden:
                    model_output.hidden = self._ops.to_tensor(hidden)
        finally:
            for sequence_id in model_input.released:
                self._forward.release(sequence_id)
        return model_output

    def _sample(self, hidden: Value, model_input: ModelInput, model_output: ModelOutput) -> None:
        if not model_input.sampled_count:
            return
        logits = self._logits(hidden, 0, model_input.sampled_count)
        sample_requests, raw_rows = model_input.sample_requests[self._turn], model_input.raw_rows[self._turn]
        if sample_requests:
            model_output.token_ids = dict(
                zip(
                    [sample_request.row for sample_request in sample_requests],
                    self._ops.sample(logits, sample_requests),
                    strict=True,
                )
            )
        if raw_rows:
            table = self._ops.to_tensor(logits)
            model_output.raw_logits = {row: table[row] for row in raw_rows}
        sampled = [row for row in model_input.top_counts if model_output.token_ids.get(row, -1) >= 0]
        self._find_logprobs(
            logits,
            0,
            [(row, model_output.token_ids[row], model_input.top_counts[row]) for row in sampled],
            model_output,
        )

    def _score(self, hidden: Value, model_input: ModelInput, model_output: ModelOutput) -> None:
        for start in range(0, len(model_input.scored), _SCORED_ROWS_AT_ONCE):
            queries = [
                (row, *asked) for row, asked in enumerate(model_input.scored[start : start + _SCORED_ROWS_AT_ONCE])
            ]
            first_row = model_input.sampled_count + start
            self._find_logprobs(
                self._logits(hidden, first_row, len(queries)), first_row, queries[self._turn], model_output
            )

    def _logits(self, hidden: Value, first_row: int, count: int) -> Value:
        assert self._head is not None
        rows = np.arange(first_row, first_row + count, dtype=np.int32)
        if self._adapters is not None:
            self._adapters.select_head_rows(rows)
        return self._head(hidden, rows)

    def _find_logprobs(
        self, logits: Value, first_row: int, queries: list[tuple[int, int, int]], model_output: ModelOutput
    ) -> None:
        if queries:
            for (row, _, _), found in zip(queries, self._ops.logprobs(logits, queries), strict=True):
                model_output.logprobs[first_row + row] = found
