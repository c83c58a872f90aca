"""Takes the task of a step that encodes images to the ranks, and their progress back."""

from __future__ import annotations

from typing import Any

from octavo.executor.model_io import ModelOutput
from octavo.executor.step_processor import StepProcessor
from octavo.ops.interface import Batch
from octavo.scheduler.step import ChunkResult, Step


class EncodingProcessor:
    def __init__(self, inner: StepProcessor) -> None:
        self._inner = inner

    def pack(self, step: Step) -> Batch:
        return self._inner.pack(step)

    def prepare_inputs(self, step: Step, batch: Batch) -> Any:
        prepared = self._inner.prepare_inputs(step, batch)
        prepared.model_input.encoding = step.encoding
        return prepared

    def process_outputs(self, prepared: Any, model_output: ModelOutput) -> list[ChunkResult]:
        if model_output.encoded is not None:
            return [ChunkResult(encoded=model_output.encoded)]
        return self._inner.process_outputs(prepared, model_output)
