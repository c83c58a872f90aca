"""Runs one step: the model, and then the sampler."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from octavo.engine.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult, Step, TokenLogprobs
from octavo.executor.batch import pack_batch
from octavo.executor.choosing import FAILURES, choose_tokens
from octavo.executor.forward import ForwardPass
from octavo.models.interface import Model
from octavo.ops.draws import LOGITS_NOT_FINITE
from octavo.ops.interface import Batch, Ops, Value
from octavo.sampling.sequence_sampler import SequenceSampler

# A prompt's logits exist only for this many positions at a time.
_SCORED_ROWS_AT_ONCE = 48


@dataclass(slots=True)
class _Scored:
    """A row of the step whose logits score the prompt's next token."""

    row: int
    token_id: int
    top_count: int
    result: ChunkResult


class Runner:
    def __init__(self, model: Model, forward: ForwardPass, ops: Ops, vocabulary_size: int, block_size: int) -> None:
        self._block_size = block_size
        self._ops = ops
        self._vocabulary_size = vocabulary_size
        self._forward = forward
        self._head = ops.program(lambda hidden, rows: model.head(ops.select_rows(hidden, rows)), 2)
        self._samplers: dict[int, SequenceSampler] = {}
        # For sequences that want prompt logprobs: the positions done. Recomputed ones are not scored again.
        self._scored_counts: dict[int, int] = {}

    def prepare(self, step: Step) -> Batch:
        """The work that needs no earlier step's results. Any thread may do it while another step runs."""
        return pack_batch(step.chunks, (), self._block_size)

    def run(self, step: Step, batch: Batch) -> list[ChunkResult]:
        for new in step.admitted:
            self._samplers[new.sequence_id] = SequenceSampler(
                new.params, new.rules, new.prompt_token_ids, new.seed, new.end_token_ids, self._vocabulary_size
            )
            self._forward.admit(new)
            if new.params.prompt_logprobs is not None:
                self._scored_counts[new.sequence_id] = 0
        try:
            return self._compute(step.chunks, batch) if step.chunks else []
        finally:
            for sequence_id in step.released:
                self._forward.release(sequence_id)
                self._samplers.pop(sequence_id, None)
                self._scored_counts.pop(sequence_id, None)

    def _compute(self, chunks: list[Chunk], batch: Batch) -> list[ChunkResult]:
        results = [ChunkResult() for _ in chunks]
        sampled_rows: list[int] = []
        sampled: list[tuple[SequenceSampler, ChunkResult]] = []
        scored: list[_Scored] = []
        row = 0
        for chunk, result in zip(chunks, results, strict=True):
            sampler = self._samplers[chunk.sequence_id]
            if chunk.token_ids[-1] == PLACEHOLDER_TOKEN:
                # There is none if the step before failed this sequence; this result will be dropped too.
                batch.token_ids[row] = sampler.output_token_ids[-1] if sampler.output_token_ids else 0
            if chunk.sequence_id in self._scored_counts:
                scored += self._rows_to_score(chunk, row, result)
            row += len(chunk.token_ids)
            if chunk.samples:
                sampled_rows.append(row - 1)
                sampled.append((sampler, result))

        output_rows = np.array(sampled_rows + [entry.row for entry in scored], np.int32)
        hidden = self._forward.run(batch._replace(output_rows=output_rows), chunks, results)
        if sampled:
            choose_tokens(self._ops, self._logits(hidden, 0, len(sampled)), sampled)
        for start in range(0, len(scored), _SCORED_ROWS_AT_ONCE):
            piece = scored[start : start + _SCORED_ROWS_AT_ONCE]
            self._score(self._logits(hidden, len(sampled) + start, len(piece)), piece)
        return results

    def _logits(self, hidden: Value, first_row: int, count: int) -> Value:
        return self._head(hidden, np.arange(first_row, first_row + count, dtype=np.int32))

    def _rows_to_score(self, chunk: Chunk, first_row: int, result: ChunkResult) -> list[_Scored]:
        sampler = self._samplers[chunk.sequence_id]
        prompt, top_count = sampler.prompt_token_ids, sampler.params.prompt_logprobs or 0
        first = max(chunk.start, self._scored_counts[chunk.sequence_id])
        positions = range(first, min(chunk.start + len(chunk.token_ids), len(prompt) - 1))
        self._scored_counts[chunk.sequence_id] += len(positions)
        return [
            _Scored(first_row + position - chunk.start, prompt[position + 1], top_count, result)
            for position in positions
        ]

    def _score(self, logits: Value, entries: list[_Scored]) -> None:
        queries = [(row, entry.token_id, entry.top_count) for row, entry in enumerate(entries)]
        for entry, found in zip(entries, self._ops.logprobs(logits, queries), strict=True):
            logprobs = TokenLogprobs(*found)
            entry.result.prompt_logprobs.append(logprobs)
            if logprobs.rank == 0:
                entry.result.error = FAILURES[LOGITS_NOT_FINITE]
