"""What a planned model takes on the disk and in memory, with its draft model or head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch

from octavo.config.cache_layout import CacheCost
from octavo.executor.loading.plan import ModelPlan
from octavo.executor.speculation.fitting import fit_speculation
from octavo.executor.speculation.loading import add_draft, plan_draft
from octavo.ops.choice import ModelNeeds
from octavo.ops.interface import AttentionSpec
from octavo.ops.reference import attention

# For a choice of device and kernels before any model is named.
TYPICAL_MODEL = ModelNeeds([AttentionSpec(32, 8, 128, 128**-0.5)], [], torch.bfloat16, False, False)


@dataclass(frozen=True)
class Footprint:
    """Of one rank."""

    # With the speculation that start-up would choose.
    plan: ModelPlan
    draft: ModelPlan | None
    weight_bytes: int
    cost: CacheCost

    def download(self) -> None:
        """Fetches the files that planning has not read."""
        for plan in filter(None, (self.plan, self.draft)):
            plan.model.open_checkpoint()
            if plan.pooler is not None and plan.model.sentence_files is not None:
                plan.model.sentence_files.fetch_weights()


def measure_footprint(plan: ModelPlan) -> Footprint:
    plan = fit_speculation(plan)
    draft = None if plan.speculation is None else plan_draft(plan, plan.speculation)
    measure_layer = partial(attention.block_bytes, is_on_gpu=bool(plan.choice.gpus))
    weight_bytes, cost = plan.measure_weights(), plan.measure_cache(measure_layer)
    if draft is not None:
        weight_bytes, cost = weight_bytes + draft.measure_weights(), add_draft(cost, draft.measure_cache(measure_layer))
    return Footprint(plan, draft, weight_bytes, cost)
