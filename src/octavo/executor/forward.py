"""Takes a step's chunks through one rank's layers, up to their hidden states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from octavo.config.cache_size import GIB
from octavo.executor.images import ImagePass
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import Failure, ImagePrompt
from octavo.executor.stage_link import StageLink
from octavo.models.interface import Model, Stage
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Ops, Value
from octavo.scheduler.step import Chunk


class ForwardPass(Protocol):
    """Whatever a model takes beside tokens goes in here."""

    def admit(self, prompt: ImagePrompt) -> None: ...

    def release(self, sequence_id: int) -> None: ...

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        """The hidden states of `batch.output_rows`. A chunk that fails alone is entered in `failures`."""

    def profile_run(self, max_model_len: int) -> None:
        """Take as much memory as the work that a step may bring beside its tokens."""


class TextPass:
    def __init__(self, program: Callable[[Batch], Value]) -> None:
        self._program = program

    def admit(self, prompt: ImagePrompt) -> None:
        """Chunks say all that there is to know."""

    def release(self, sequence_id: int) -> None:
        """Nothing is kept."""

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        return self._program(batch)

    def profile_run(self, max_model_len: int) -> None:
        """There is no such work."""


def prepare_pass(model: Model, ops: Ops, plan: ModelPlan, link: StageLink | None) -> ForwardPass:
    def prepare(forward: Callable[..., Value], extra_count: int) -> Callable[..., Value]:
        program = ops.step_program(forward, extra_count, plan.limits)
        return program if link is None or plan.parallel_rank.is_last_stage else _handing_on(program, ops, plan, link)

    if link is not None and not plan.parallel_rank.is_first_stage:
        assert isinstance(model, Stage)
        return TextPass(_taking_over(prepare(lambda batch, x: model.transform(x, batch), 1), model, ops, plan, link))
    if isinstance(model, VisionModel):
        cache_bytes = int(plan.arguments.mm_processor_cache_gb * GIB)
        return ImagePass(
            model, ops, prepare(model.forward_with_images, 2), cache_bytes, is_alone=plan.parallel_rank.tensor_size == 1
        )
    return TextPass(prepare(model.forward, 0))


def _handing_on(program: Callable[..., Value], ops: Ops, plan: ModelPlan, link: StageLink) -> Callable[..., None]:
    def run(batch: Batch, *extras: Value) -> None:
        hidden = ops.to_tensor(program(batch, *extras))[: len(batch.token_ids)]
        # The positions go along, because only the first stage knows how images move them.
        link.send(hidden.to(plan.choice.dtype), batch.positions)

    return run


def _taking_over(
    program: Callable[..., Value], model: Stage, ops: Ops, plan: ModelPlan, link: StageLink
) -> Callable[[Batch], Value]:
    def run(batch: Batch) -> Value:
        rows = len(batch.token_ids)
        hidden, positions = link.receive(rows, model.hidden_size, rows * model.position_axes, plan.choice.dtype)
        return program(batch._replace(positions=positions), ops.from_tensor(hidden))

    return run
