"""Puts together the director that an engine's settings call for."""

from __future__ import annotations

from typing import Any, Protocol

from octavo.executor.generation import GenerationProcessor
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.lora_manager import LoRAManager
from octavo.executor.model_io import ModelOutput
from octavo.executor.pooling import PoolingProcessor
from octavo.executor.speculation.proposer import Proposer
from octavo.executor.speculation.speculator import Speculator
from octavo.ops.interface import Batch, Ops
from octavo.scheduler.step import ChunkResult, Step


class StepProcessor(Protocol):
    """See `GenerationProcessor`."""

    def pack(self, step: Step) -> Batch: ...

    def prepare_inputs(self, step: Step, batch: Batch) -> Any:
        """The result has the step's `ModelInput` as its attribute `model_input`."""

    def process_outputs(self, prepared: Any, model_output: ModelOutput) -> list[ChunkResult]: ...


def make_processor(plan: ModelPlan, ops: Ops, draft: Proposer | None = None) -> StepProcessor:
    processor: StepProcessor
    if "generate" not in plan.tasks:
        processor = PoolingProcessor(plan)
    elif plan.arguments.speculative_config:
        processor = Speculator(plan, ops, draft)
    else:
        processor = GenerationProcessor(plan.cache.block_size, ops)
    return LoRAManager(processor, plan.arguments.max_loras) if plan.arguments.enable_lora else processor
