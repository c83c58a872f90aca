"""Puts together the step processor that an engine's settings call for."""

from __future__ import annotations

from octavo.executor.encoding_processor import EncodingProcessor
from octavo.executor.generation import GenerationProcessor
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.lora_manager import LoRAManager
from octavo.executor.pooling import PoolingProcessor
from octavo.executor.speculation.head_processor import HeadProcessor
from octavo.executor.speculation.head_proposer import HeadProposer
from octavo.executor.speculation.proposer import Proposer
from octavo.executor.speculation.speculator import Speculator
from octavo.executor.step_processor import StepProcessor
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.interface import Ops


def make_processor(plan: ModelPlan, ops: Ops, draft: Proposer | None = None) -> StepProcessor:
    processor: StepProcessor
    if "generate" not in plan.tasks:
        processor = PoolingProcessor(plan)
    elif plan.speculation is not None:
        processor = Speculator(plan, ops, draft)
        if isinstance(draft, HeadProposer):
            processor = HeadProcessor(processor, draft)
    else:
        processor = GenerationProcessor(plan.cache_layout, ops)
    if isinstance(plan.spec, VisionModelSpec):
        processor = EncodingProcessor(processor)
    return LoRAManager(processor, plan.arguments.max_loras) if plan.arguments.enable_lora else processor
