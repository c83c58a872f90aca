"""Keeps each sequence's sampling state: turns a step into the model's input, and its output into tokens.

It stays in the caller's process, with the grammars and the user's own code. Whatever fails for one sequence ends that
one alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from octavo.config.cache_layout import CacheLayout
from octavo.errors import DeadEndError, GenerationError
from octavo.executor.batch import pack_batch
from octavo.executor.model_io import ImagePrompt, ModelInput, ModelOutput
from octavo.ops.interface import Batch, Ops
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, SampleRequest
from octavo.sampling.sequence_sampler import SequenceSampler
from octavo.scheduler.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult, Step, TokenLogprobs

_FAILURES = {
    LOGITS_NOT_FINITE: "The model's logits are not finite. Its weights may be damaged, or too large for their type.",
    NO_TOKEN_ALLOWED: "The request's sampling parameters leave no token to choose.",
}


@dataclass(slots=True)
class PreparedStep:
    """A model input, and the sequence that each of its rows is for."""

    model_input: ModelInput
    results: list[ChunkResult]
    sampled: list[tuple[SequenceSampler, ChunkResult, SampleRequest]] = field(default_factory=list)
    scored: list[ChunkResult] = field(default_factory=list)


class GenerationProcessor:
    def __init__(self, layout: CacheLayout, ops: Ops) -> None:
        """`ops` samples from logits that a request's processors have changed."""
        self._layout = layout
        self._ops = ops
        self._samplers: dict[int, SequenceSampler] = {}
        # For sequences that want prompt logprobs: the positions done. Recomputed ones are not scored again.
        self._scored_counts: dict[int, int] = {}

    def pack(self, step: Step) -> Batch:
        """The part that needs no earlier step's results. Any thread may do it while another step runs."""
        return pack_batch(step.chunks, (), self._layout.block_size, len(self._layout.groups))

    def prepare_inputs(self, step: Step, batch: Batch) -> PreparedStep:
        """The outputs of earlier steps that sample for the same sequences must have been processed."""
        image_prompts = []
        for new in step.admitted:
            self._samplers[new.sequence_id] = SequenceSampler(
                new.params, new.rules, new.prompt_token_ids, new.seed, new.end_token_ids
            )
            if new.params.prompt_logprobs is not None:
                self._scored_counts[new.sequence_id] = 0
            if new.images:
                image_prompts.append(ImagePrompt(new.sequence_id, new.prompt_token_ids, new.images))
        prepared = PreparedStep(
            ModelInput(batch, step.chunks, image_prompts, step.released), [ChunkResult() for _ in step.chunks]
        )
        sampled_rows: list[int] = []
        scored_rows: list[int] = []
        row = 0
        for chunk, result in zip(step.chunks, prepared.results, strict=True):
            sampler = self._samplers[chunk.sequence_id]
            if chunk.token_ids[-1] == PLACEHOLDER_TOKEN:
                # There is none if the step before failed this sequence; this result will be dropped too.
                batch.token_ids[row] = sampler.output_token_ids[-1] if sampler.output_token_ids else 0
            if chunk.sequence_id in self._scored_counts:
                scored_rows += [row + position - chunk.start for position in self._ask_scores(prepared, chunk, result)]
            row += len(chunk.token_ids)
            if chunk.samples and self._ask_token(prepared, sampler, result):
                sampled_rows.append(row - 1)
        prepared.model_input.sampled_count = len(sampled_rows)
        prepared.model_input.batch = batch._replace(output_rows=np.array(sampled_rows + scored_rows, np.int32))
        for sequence_id in step.released:
            self._samplers.pop(sequence_id, None)
            self._scored_counts.pop(sequence_id, None)
        return prepared

    def process_outputs(self, prepared: PreparedStep, model_output: ModelOutput) -> list[ChunkResult]:
        for row, (sampler, result, sample_request) in enumerate(prepared.sampled):
            if row in model_output.raw_logits:
                try:
                    self._sample_processed(sampler, sample_request, model_output)
                except GenerationError as error:
                    result.error = str(error)
                    continue
            token_id = model_output.token_ids[row]
            if token_id < 0:
                result.error, result.is_dead_end = _FAILURES[token_id], token_id == NO_TOKEN_ALLOWED
                continue
            sampler.accept(token_id)
            result.token_ids.append(token_id)
            if sampler.params.logprobs is not None:
                result.logprobs = [TokenLogprobs(*model_output.logprobs[row])]
        for row, result in enumerate(prepared.scored, prepared.model_input.sampled_count):
            result.prompt_logprobs.append(TokenLogprobs(*model_output.logprobs[row]))
            if result.prompt_logprobs[-1].rank == 0:
                result.error = _FAILURES[LOGITS_NOT_FINITE]
        for index, failure in model_output.failures.items():
            prepared.results[index].error, prepared.results[index].invalid_from = failure
        return prepared.results

    def _ask_token(self, prepared: PreparedStep, sampler: SequenceSampler, result: ChunkResult) -> bool:
        model_input, row = prepared.model_input, len(prepared.sampled)
        try:
            sample_request = sampler.next_sample_request(row)
        except GenerationError as error:
            result.error, result.is_dead_end = str(error), isinstance(error, DeadEndError)
            return False
        prepared.sampled.append((sampler, result, sample_request))
        if sampler.params.logits_processors:
            model_input.raw_rows.append(row)
            return True
        model_input.sample_requests.append(sample_request)
        if sampler.params.logprobs is not None:
            model_input.top_counts[row] = sampler.params.logprobs
        return True

    def _ask_scores(self, prepared: PreparedStep, chunk: Chunk, result: ChunkResult) -> range:
        sampler = self._samplers[chunk.sequence_id]
        prompt, top_count = sampler.prompt_token_ids, sampler.params.prompt_logprobs or 0
        first = max(chunk.start, self._scored_counts[chunk.sequence_id])
        positions = range(first, min(chunk.start + len(chunk.token_ids), len(prompt) - 1))
        self._scored_counts[chunk.sequence_id] += len(positions)
        prepared.model_input.scored += [(prompt[position + 1], top_count) for position in positions]
        prepared.scored += [result] * len(positions)
        return positions

    def _sample_processed(
        self, sampler: SequenceSampler, sample_request: SampleRequest, model_output: ModelOutput
    ) -> None:
        ops, logits = self._ops, model_output.raw_logits[sample_request.row]
        processed = _process(sampler, logits.clone(), sample_request)
        [token_id] = ops.sample(ops.from_logits(processed[None]), [replace(sample_request, row=0)])
        model_output.token_ids[sample_request.row] = token_id
        if token_id >= 0 and sampler.params.logprobs is not None:
            query = (0, token_id, sampler.params.logprobs)
            [model_output.logprobs[sample_request.row]] = ops.logprobs(ops.from_logits(logits[None]), [query])


def _process(sampler: SequenceSampler, logits: torch.Tensor, sample_request: SampleRequest) -> torch.Tensor:
    try:
        return sampler.process(logits, sample_request)
    except GenerationError:
        raise
    # The processors are the user's code, and even sys.exit in one must not end the engine's thread.
    except BaseException as error:
        raise GenerationError(f"A logits processor raised {type(error).__name__}: {error}") from None
