"""Takes a step's chunks through the model, up to its hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from octavo.config.cache_size import GIB
from octavo.config.settings import EngineConfig
from octavo.engine.step import Admission, Chunk, ChunkResult
from octavo.executor.batch import pack_batch
from octavo.executor.images import ImagePass
from octavo.models.interface import Model
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Ops, Value


class ForwardPass(Protocol):
    """Whatever a model takes beside tokens goes in here."""

    def admit(self, admission: Admission) -> None: ...

    def release(self, sequence_id: int) -> None: ...

    def run(self, chunks: Sequence[Chunk], results: Sequence[ChunkResult], output_rows: Sequence[int]) -> Value:
        """The hidden states of `output_rows`. A failure of one chunk alone is written to its result."""


class TextPass:
    def __init__(self, model: Model, ops: Ops, block_size: int) -> None:
        self._block_size = block_size
        self._program = ops.program(lambda *inputs: model.forward(Batch(*inputs)), len(Batch._fields))

    def admit(self, admission: Admission) -> None:
        """Chunks say all that there is to know."""

    def release(self, sequence_id: int) -> None:
        """Nothing is kept."""

    def run(self, chunks: Sequence[Chunk], results: Sequence[ChunkResult], output_rows: Sequence[int]) -> Value:
        return self._program(*pack_batch(chunks, output_rows, self._block_size))


def prepare_pass(model: Model, ops: Ops, config: EngineConfig) -> ForwardPass:
    if isinstance(model, VisionModel):
        return ImagePass(model, ops, config.block_size, int(config.arguments.mm_processor_cache_gb * GIB))
    return TextPass(model, ops, config.block_size)
