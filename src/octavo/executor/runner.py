"""Runs one step: the model, and then the sampler."""

from __future__ import annotations

from octavo.engine.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult, Step, TokenLogprobs
from octavo.executor.batch import pack_batch
from octavo.models.decoder import Decoder
from octavo.ops.draws import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED
from octavo.ops.interface import Batch, Ops, Value
from octavo.sampling.sequence_sampler import SequenceSampler

_FAILURES = {
    LOGITS_NOT_FINITE: "The model's logits are not finite. Its weights may be damaged, or too large for their type.",
    NO_TOKEN_ALLOWED: "The request's sampling parameters leave no token to choose.",
}


class Runner:
    def __init__(self, model: Decoder, ops: Ops, vocabulary_size: int, block_size: int) -> None:
        self._ops = ops
        self._vocabulary_size = vocabulary_size
        self._block_size = block_size
        self._body = ops.program(lambda *inputs: model.forward(Batch(*inputs)), len(Batch._fields))
        self._head = ops.program(model.head, 1)
        self._samplers: dict[int, SequenceSampler] = {}

    def run(self, step: Step) -> list[ChunkResult]:
        for new in step.admitted:
            self._samplers[new.sequence_id] = SequenceSampler(
                new.params, new.prompt_token_ids, new.seed, new.end_token_ids
            )
        try:
            return self._compute(step.chunks) if step.chunks else []
        finally:
            for sequence_id in step.released:
                self._samplers.pop(sequence_id, None)

    def _compute(self, chunks: list[Chunk]) -> list[ChunkResult]:
        results = [ChunkResult() for _ in chunks]
        output_rows: list[int] = []
        sampled: list[tuple[SequenceSampler, ChunkResult]] = []
        last_row = -1
        for chunk, result in zip(chunks, results, strict=True):
            sampler = self._samplers[chunk.sequence_id]
            if chunk.token_ids[-1] == PLACEHOLDER_TOKEN:
                # There is none if the step before failed this sequence; this result will be dropped too.
                chunk.token_ids[-1] = sampler.output_token_ids[-1] if sampler.output_token_ids else 0
            last_row += len(chunk.token_ids)
            if chunk.samples:
                output_rows.append(last_row)
                sampled.append((sampler, result))
        hidden = self._body(*pack_batch(chunks, output_rows, self._block_size))
        if sampled:
            self._sample(self._head(hidden), sampled)
        return results

    def _sample(self, logits: Value, sampled: list[tuple[SequenceSampler, ChunkResult]]) -> None:
        token_ids = self._ops.sample(logits, [sampler.next_draw(row) for row, (sampler, _) in enumerate(sampled)])
        queries = []
        for row, ((sampler, result), token_id) in enumerate(zip(sampled, token_ids, strict=True)):
            if token_id < 0:
                result.error = _FAILURES[token_id]
                continue
            sampler.accept(token_id)
            result.token_ids.append(token_id)
            if sampler.params.logprobs is not None:
                queries.append((row, token_id, self._top_count(sampler.params.logprobs)))
        if queries:
            for (row, _, _), found in zip(queries, self._ops.logprobs(logits, queries), strict=True):
                sampled[row][1].logprobs = [TokenLogprobs(*found)]

    def _top_count(self, asked: int) -> int:
        return self._vocabulary_size if asked < 0 else min(asked, self._vocabulary_size)
