"""Takes a step's chunks through the model, up to its hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import GIB
from octavo.engine.step import Admission, Chunk, ChunkResult
from octavo.executor.images import ImagePass
from octavo.models.interface import Model
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Ops, StepLimits, Value


class ForwardPass(Protocol):
    """Whatever a model takes beside tokens goes in here."""

    def admit(self, admission: Admission) -> None: ...

    def release(self, sequence_id: int) -> None: ...

    def run(self, batch: Batch, chunks: Sequence[Chunk], results: Sequence[ChunkResult]) -> Value:
        """The hidden states of `batch.output_rows`. A failure of one chunk alone is written to its result."""

    def rehearse(self, max_model_len: int) -> None:
        """Take as much memory as the work that a step may bring beside its tokens."""


class TextPass:
    def __init__(self, model: Model, ops: Ops, limits: StepLimits) -> None:
        self._program = ops.step_program(model.forward, 0, limits)

    def admit(self, admission: Admission) -> None:
        """Chunks say all that there is to know."""

    def release(self, sequence_id: int) -> None:
        """Nothing is kept."""

    def run(self, batch: Batch, chunks: Sequence[Chunk], results: Sequence[ChunkResult]) -> Value:
        return self._program(batch)

    def rehearse(self, max_model_len: int) -> None:
        """There is no such work."""


def prepare_pass(model: Model, ops: Ops, arguments: EngineArgs, limits: StepLimits) -> ForwardPass:
    if isinstance(model, VisionModel):
        return ImagePass(model, ops, limits, int(arguments.mm_processor_cache_gb * GIB))
    return TextPass(model, ops, limits)
