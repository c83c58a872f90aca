"""The interface that turns a scheduled step into the model's inputs, and the model's outputs into results."""

from __future__ import annotations

from typing import Any, Protocol

from octavo.executor.model_io import ModelOutput
from octavo.ops.interface import Batch
from octavo.scheduler.step import ChunkResult, Step


class StepProcessor(Protocol):
    """See `GenerationProcessor`."""

    def pack(self, step: Step) -> Batch: ...

    def prepare_inputs(self, step: Step, batch: Batch) -> Any:
        """The result has the step's `ModelInput` as its attribute `model_input`."""

    def process_outputs(self, prepared: Any, model_output: ModelOutput) -> list[ChunkResult]: ...
