"""Puts together the director that an engine's settings call for."""

from __future__ import annotations

from typing import Any, Protocol

from octavo.executor.generation import Director
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.lora_manager import AdapterDirector
from octavo.executor.model_io import Outcome
from octavo.executor.pooling import PoolingDirector
from octavo.executor.speculation.proposer import Proposer
from octavo.executor.speculation.speculator import SpeculatingDirector
from octavo.ops.interface import Batch, Ops
from octavo.scheduler.step import ChunkResult, Step


class StepDirector(Protocol):
    """See `Director`."""

    def pack(self, step: Step) -> Batch: ...

    def order(self, step: Step, batch: Batch) -> Any:
        """The result has the step's `Work` as its attribute `work`."""

    def settle(self, order: Any, outcome: Outcome) -> list[ChunkResult]: ...


def make_director(plan: ModelPlan, ops: Ops, draft: Proposer | None = None) -> StepDirector:
    director: StepDirector
    if "generate" not in plan.tasks:
        director = PoolingDirector(plan)
    elif plan.arguments.speculative_config:
        director = SpeculatingDirector(plan, ops, draft)
    else:
        director = Director(plan.cache.block_size, ops)
    return AdapterDirector(director, plan.arguments.max_loras) if plan.arguments.enable_lora else director
