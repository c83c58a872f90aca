"""The step processor and the runner of a model that embeds or scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from octavo.executor.batch import pack_batch
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import Failure, ModelInput, ModelOutput
from octavo.models.pooling.encoder import TextEncoderSpec
from octavo.models.pooling.pooler import Pooler
from octavo.ops.interface import Batch, Integers, Value
from octavo.scheduler.step import ChunkResult, Step

_NOT_FINITE = "The model's output is not finite. Its weights may be damaged, or too large for their type."


@dataclass(slots=True)
class PreparedPoolingStep:
    model_input: ModelInput


class PoolingProcessor:
    """Keeps no state: an encoder gets a text in the step that admits it, and a decoder's past is in its cache."""

    def __init__(self, plan: ModelPlan) -> None:
        assert plan.pooler is not None
        self._encoder = plan.spec if isinstance(plan.spec, TextEncoderSpec) else None
        self._reads_last_row = plan.pooler.modes == ("lasttoken",)
        self._is_cross_encoder = plan.pooler.is_cross_encoder
        self._block_size, self._group_count = plan.cache.block_size, plan.group_count

    def pack(self, step: Step) -> Batch:
        if self._encoder is None:
            batch = pack_batch(step.chunks, (), self._block_size, self._group_count)
        else:
            lengths = np.array([len(chunk.token_ids) for chunk in step.chunks], np.int32)
            starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            token_ids = np.fromiter(chain.from_iterable(chunk.token_ids for chunk in step.chunks), np.int32)
            positions, none = self._encoder.positions(token_ids, starts), np.empty(0, np.int32)
            batch = Batch(token_ids, positions, none, starts, lengths, none, none, none)
        # The one row that is pooled, or the first of several.
        rows = batch.query_starts[1:] - 1 if self._reads_last_row else batch.query_starts[:-1]
        if not self._reads_last_row and not self._is_cross_encoder:
            # An embedder's second text is what follows a prompt that is not pooled.
            rows = rows + np.array([start or 0 for start in _second_text_starts(step)], np.int32)
        return batch._replace(output_rows=rows[np.array([chunk.samples for chunk in step.chunks], bool)])

    def prepare_inputs(self, step: Step, batch: Batch) -> PreparedPoolingStep:
        model_input = ModelInput(batch, step.chunks, [], step.released)
        if self._encoder is not None:
            model_input.token_types = np.zeros(len(batch.token_ids), np.int32)
            if self._is_cross_encoder and self._encoder.marks_second_text:
                _mark_second_texts(step, batch.query_starts, model_input.token_types)
        return PreparedPoolingStep(model_input)

    def process_outputs(self, prepared: PreparedPoolingStep, model_output: ModelOutput) -> list[ChunkResult]:
        results = [ChunkResult() for _ in prepared.model_input.chunks]
        for index, vector in model_output.pooled.items():
            results[index].token_ids, results[index].pooled = [0], vector
        for index, failure in model_output.failures.items():
            results[index].error, results[index].invalid_from = failure
        return results


class PoolingRunner:
    def __init__(self, forward: Callable[[ModelInput, ModelOutput], Value], pooler: Pooler | None) -> None:
        """Of an engine's ranks, one has the pooler."""
        self._forward = forward
        self._pooler = pooler

    def run(self, model_input: ModelInput) -> ModelOutput:
        model_output = ModelOutput()
        if not model_input.chunks:
            return model_output
        hidden = self._forward(model_input, model_output)
        ending = [index for index, chunk in enumerate(model_input.chunks) if chunk.samples]
        if self._pooler is not None and ending:
            vectors = self._pooler(hidden, model_input.batch.query_starts, model_input.batch.output_rows)
            for index, vector in zip(ending, vectors, strict=True):
                if np.isfinite(vector).all():
                    model_output.pooled[index] = vector.tolist()
                else:
                    model_output.failures[index] = Failure(_NOT_FINITE, model_input.chunks[index].start)
        return model_output


def _mark_second_texts(step: Step, starts: Integers, token_types: Integers) -> None:
    for index, second_start in enumerate(_second_text_starts(step)):
        if second_start is not None:
            token_types[starts[index] + second_start : starts[index + 1]] = 1


def _second_text_starts(step: Step) -> list[int | None]:
    starts = {new.sequence_id: new.second_text_start for new in step.admitted}
    return [starts.get(chunk.sequence_id) for chunk in step.chunks]
