"""Builds a rank's model, and the runner that its job calls for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from octavo.executor.forward import prepare_pass
from octavo.executor.generation import GenerationProcessor
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.pooling import PoolingProcessor, PoolingRunner
from octavo.executor.runner import Runner
from octavo.executor.stage_link import StageLink
from octavo.executor.step_processor import StepProcessor
from octavo.models.builder import LayerBuilder
from octavo.models.interface import Model, TextEncoder
from octavo.models.pooling.pooler import Pooler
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


def build_runner(plan: ModelPlan, builder: LayerBuilder, link: StageLink | None) -> RunnableModel:
    """Reads the weights."""
    ops, model = builder.ops, plan.spec.build(builder)
    if plan.pooler is None:
        assert not isinstance(model, TextEncoder)
        forward = prepare_pass(model, ops, plan, link, builder.adapters)
        return RunnableModel(
            model,
            Runner(model, forward, ops, plan.parallel_rank, builder.adapters),
            lambda: GenerationProcessor(plan.cache_layout, ops),
            forward.profile_run,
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
