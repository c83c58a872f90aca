"""Takes a step's chunks through one rank's layers, up to their hidden states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from octavo.executor.images import ImagePass, ImageRows, on_axes
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import Failure, ImagePrompt
from octavo.executor.stage_link import StageLink
from octavo.models.adapters import AdapterBank
from octavo.models.interface import Model, Stage
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch, Integers, Ops, Value
from octavo.scheduler.encoding_task import EncodingProgress, EncodingTask
from octavo.scheduler.step import Chunk


class ForwardPass(Protocol):
    """Whatever a model takes beside tokens goes in here."""

    def admit(self, prompt: ImagePrompt) -> None: ...

    def release(self, sequence_id: int) -> None: ...

    def encode(self, task: EncodingTask) -> EncodingProgress | None:
        """None on a rank that has no tower."""

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        """The hidden states of `batch.output_rows`. A chunk that fails alone is entered in `failures`."""

    def locate(self, indices: Integers, chunks: Sequence[Chunk]) -> Integers:
        """The positions that the model gives the chunks' tokens, from their indices in their sequences."""

    def take_image_rows(self) -> ImageRows | None:
        """What the last `run` put in place of embeddings. It is kept only for a draft head."""

    def profile_run(self, max_model_len: int) -> None:
        """Take as much memory as the work that a step may bring beside its tokens."""


class TextPass:
    def __init__(self, program: Callable[[Batch], Value], position_axes: int = 1) -> None:
        self._program = program
        self._position_axes = position_axes

    def admit(self, prompt: ImagePrompt) -> None:
        """Chunks say all that there is to know."""

    def release(self, sequence_id: int) -> None:
        """Nothing is kept."""

    def encode(self, task: EncodingTask) -> EncodingProgress | None:
        return None

    def run(self, batch: Batch, chunks: Sequence[Chunk], failures: dict[int, Failure]) -> Value:
        return self._program(on_axes(batch, self._position_axes))

    def locate(self, indices: Integers, chunks: Sequence[Chunk]) -> Integers:
        return indices.repeat(self._position_axes)

    def take_image_rows(self) -> ImageRows | None:
        return None

    def profile_run(self, max_model_len: int) -> None:
        """There is no such work."""


def prepare_pass(
    model: Model, ops: Ops, plan: ModelPlan, link: StageLink | None, adapters: AdapterBank | None
) -> ForwardPass:
    def prepare(forward: Callable[..., Value], extra_count: int) -> Callable[..., Value]:
        program = ops.step_program(forward, extra_count, plan.limits)
        if adapters is not None:
            program = _updating_embeddings(program, forward, extra_count, ops, plan, adapters)
        return program if link is None or plan.parallel_rank.is_last_stage else _handing_on(program, ops, plan, link)

    if link is not None and not plan.parallel_rank.is_first_stage:
        assert isinstance(model, Stage)
        return TextPass(_taking_over(prepare(lambda batch, x: model.transform(x, batch), 1), model, ops, plan, link))
    if isinstance(model, VisionModel):
        return ImagePass(model, ops, plan, prepare)
    return TextPass(prepare(model.forward, 0), model.position_axes if isinstance(model, Stage) else 1)


def _updating_embeddings(
    plain: Callable[..., Value],
    forward: Callable[..., Value],
    extra_count: int,
    ops: Ops,
    plan: ModelPlan,
    adapters: AdapterBank,
) -> Callable[..., Value]:
    """A step in which an adapter changes the embeddings has a program of its own, so that other steps pay nothing."""

    @cache
    def prepare_adapted() -> Callable[..., Value]:
        def adapted(batch: Batch, updates: Value, *extras: Value) -> Value:
            return forward(batch, *extras, embedding_updates=updates)

        return ops.step_program(adapted, 1 + extra_count, plan.limits)

    def run(batch: Batch, *extras: Value) -> Value:
        updates = adapters.embedding_updates(batch.token_ids)
        return plain(batch, *extras) if updates is None else prepare_adapted()(batch, updates, *extras)

    return run


def _handing_on(program: Callable[..., Value], ops: Ops, plan: ModelPlan, link: StageLink) -> Callable[..., None]:
    sends_ends = plan.whole_image_tokens > 0

    def run(batch: Batch, *extras: Value) -> None:
        hidden = ops.to_tensor(program(batch, *extras))[: len(batch.token_ids)]
        # The positions go along, because only the first stage knows how images move them.
        integers = batch.positions
        if sends_ends:
            # Zeros stand for an empty list.
            ends = batch.visible_ends if len(batch.visible_ends) else np.zeros(len(hidden), np.int32)
            integers = np.concatenate([integers, ends])
        link.send(hidden.to(plan.choice.residual_dtype), integers)

    return run


def _taking_over(
    program: Callable[..., Value], model: Stage, ops: Ops, plan: ModelPlan, link: StageLink
) -> Callable[[Batch], Value]:
    token_integers = model.position_axes + (plan.whole_image_tokens > 0)

    def run(batch: Batch) -> Value:
        rows = len(batch.token_ids)
        hidden, integers = link.receive(rows, model.hidden_size, rows * token_integers, plan.choice.residual_dtype)
        positions, ends = np.split(integers, [rows * model.position_axes])
        batch = batch._replace(positions=positions, visible_ends=ends if ends.any() else ends[:0])
        return program(batch, ops.from_tensor(hidden))

    return run
