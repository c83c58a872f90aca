"""Asks each step for the hidden states that a draft head reads, and hands them to its cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.speculation.head_proposer import HeadProposer
from octavo.executor.step_processor import StepProcessor
from octavo.ops.interface import Batch, Integers
from octavo.scheduler.step import ChunkResult, Step


class _Span(NamedTuple):
    """The tokens of a chunk that the head follows."""

    chunk_index: int
    start: int
    # In the batch.
    rows: range


@dataclass(slots=True)
class _PreparedHeadStep:
    model_input: ModelInput
    inner: Any
    spans: list[_Span]
    # For each row of the batch, its index among the output rows.
    places: Integers


class HeadProcessor:
    """Wraps the speculator that has this proposer. One step is in flight at a time."""

    def __init__(self, inner: StepProcessor, proposer: HeadProposer) -> None:
        self._inner = inner
        self._proposer = proposer
        self._first_reads: dict[int, int] = {}

    def pack(self, step: Step) -> Batch:
        return self._inner.pack(step)

    def prepare_inputs(self, step: Step, batch: Batch) -> _PreparedHeadStep:
        self._first_reads |= {new.sequence_id: self._proposer.choose_first_read(new) for new in step.admitted}
        if any(len(chunk.token_ids) == 1 for chunk in step.chunks):
            self._proposer.count_step()
        inner = self._inner.prepare_inputs(step, batch)
        model_input = inner.model_input
        batch, spans = model_input.batch, []
        for index, (chunk, end) in enumerate(zip(model_input.chunks, batch.query_starts[1:].tolist(), strict=True)):
            start = self._proposer.cache.begin(chunk, self._first_reads[chunk.sequence_id])
            if (count := chunk.start + len(chunk.token_ids) - start) > 0:
                spans.append(_Span(index, start, range(end - count, end)))
        for sequence_id in step.released:
            self._first_reads.pop(sequence_id, None)

        rows = batch.output_rows.tolist()
        rows += sorted(set().union(*(span.rows for span in spans)).difference(rows))
        places = np.empty(len(batch.token_ids), np.int32)
        places[rows] = range(len(rows))
        model_input.batch = batch._replace(output_rows=np.array(rows, np.int32))
        model_input.wants_hidden = bool(spans)
        return _PreparedHeadStep(model_input, inner, spans, places)

    def process_outputs(self, prepared: _PreparedHeadStep, model_output: ModelOutput) -> list[ChunkResult]:
        results = self._inner.process_outputs(prepared.inner, model_output)
        model_input, cache = prepared.model_input, self._proposer.cache
        images = self._proposer.runner.take_image_rows()
        for index, start, rows in prepared.spans:
            result = results[index]
            kept = slice(rows.start, rows.stop - result.draft_count + result.accepted_count)
            if result.error is None and kept.start < kept.stop:
                assert model_output.hidden is not None
                token_ids = model_input.batch.token_ids[kept].tolist()
                chunk = replace(model_input.chunks[index], start=start, token_ids=token_ids)
                cache.add(chunk, model_output.hidden.numpy()[prepared.places[kept]], images and images.within(kept))
        cache.flush()
        return results
