"""Builds a rank's model, and the runner that its job calls for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from octavo.common.logs import logger
from octavo.errors import CheckpointError
from octavo.executor.draft_head_runner import DraftHeadRunner
from octavo.executor.forward import prepare_pass
from octavo.executor.generation import GenerationProcessor
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.pooling import PoolingProcessor, PoolingRunner
from octavo.executor.runner import Runner
from octavo.executor.stage_link import StageLink
from octavo.executor.step_processor import StepProcessor
from octavo.models.builder import LayerBuilder
from octavo.models.decoder import Decoder
from octavo.models.draft_head import DraftHead
from octavo.models.interface import Model, TextEncoder
from octavo.models.pooling.pooler import Pooler
from octavo.models.vision.model import VisionModel
from octavo.ops.interface import Batch


class StepRunner(Protocol):
    def run(self, model_input: ModelInput) -> ModelOutput: ...


@dataclass(frozen=True)
class RunnableModel:
    model: Model | TextEncoder
    runner: StepRunner
    # Makes a plain step processor, for dummy steps.
    make_processor: Callable[[], StepProcessor]
    # See `ForwardPass.profile_run`.
    profile_run: Callable[[int], None] = lambda length: None
    draft_head: DraftHeadRunner | None = None


def build_runner(plan: ModelPlan, builder: LayerBuilder, link: StageLink | None) -> RunnableModel:
    """Reads the weights."""
    # The head comes first, so that a fault in it is not found only after all the model's weights.
    head = _build_draft_head(plan, builder)
    ops, model = builder.ops, plan.spec.build(builder)
    if plan.pooler is None:
        assert not isinstance(model, TextEncoder)
        forward = prepare_pass(model, ops, plan, link, builder.adapters)
        head_runner = None
        if head is not None:
            decoder = model.decoder if isinstance(model, VisionModel) else model
            assert isinstance(decoder, Decoder)
            head_runner = DraftHeadRunner(head, decoder, forward, ops, builder.adapters)
        return RunnableModel(
            model,
            Runner(model, forward, ops, plan.parallel_rank, builder.adapters),
            lambda: GenerationProcessor(plan.cache_layout, ops),
            forward.profile_run,
            head_runner,
        )
    # Every rank reads it, so that none finds its tensors left over.
    pooler = Pooler(builder, plan.pooler)
    own_pooler = pooler if plan.parallel_rank.is_last_stage and plan.parallel_rank.tensor_rank == 0 else None
    if isinstance(model, TextEncoder):
        encode = ops.program(lambda types, *batch: model.encode(Batch(*batch), types), 1 + len(Batch._fields))
        runner = PoolingRunner(lambda model_input, _: encode(model_input.token_types, *model_input.batch), own_pooler)
        return RunnableModel(model, runner, lambda: PoolingProcessor(plan))
    forward = prepare_pass(model, ops, plan, link, builder.adapters)
    runner = PoolingRunner(
        lambda model_input, model_output: forward.run(model_input.batch, model_input.chunks, model_output.failures),
        own_pooler,
    )
    return RunnableModel(model, runner, lambda: PoolingProcessor(plan), forward.profile_run)


def _build_draft_head(plan: ModelPlan, builder: LayerBuilder) -> DraftHead | None:
    if plan.draft_head is None:
        return None
    checkpoint = plan.draft_head.stored.open_checkpoint()
    own_builder = LayerBuilder(checkpoint, plan.conversion, builder.ops, plan.cache, plan.parallel_rank, None, [0])
    try:
        return DraftHead(own_builder, plan.draft_head.spec)
    except CheckpointError as error:
        if plan.arguments.speculative_config:
            raise CheckpointError(f"The draft head cannot be used. {error}") from None
        logger.warning("going on without the model's draft head, which cannot be loaded: %s", error)
        return None
