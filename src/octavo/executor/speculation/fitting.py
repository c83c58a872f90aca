"""Gives up speculation that nobody asked for, where the memory that it takes would cost a start or a request."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from octavo.common.logs import logger
from octavo.config.cache_size import is_size_given
from octavo.config.rank import parallel_ranks
from octavo.errors import ConfigurationError
from octavo.executor.loading.memory import HostBudget
from octavo.executor.loading.plan import ModelPlan
from octavo.ops.reference import attention

# A cache whose size follows the free memory varies by this much from start to start.
_TOLERATED_LOSS = 0.03


def fit_speculation(plan: ModelPlan) -> ModelPlan:
    """For the driver's plan. The ranks learn of the decision from the arguments."""
    arguments = plan.arguments
    if plan.speculation is None or arguments.speculation or arguments.speculative_config:
        return plan
    plain = replace(plan, arguments=replace(arguments, speculation=False), speculation=None)
    if plan.cache_layout.states is None:
        return plan
    budget = HostBudget.measure(arguments.rank_count)
    share = 1.0 if is_size_given(arguments) else 1 - _TOLERATED_LOSS
    length, plain_length = _find_longest(plan, budget), _find_longest(plain, budget)
    if length and length >= share * plain_length:
        return plan
    if plain_length:
        logger.info("not speculating, since its memory would shorten the longest sequence; --speculation turns it on")
    return plain


def _find_longest(plan: ModelPlan, budget: HostBudget) -> int:
    """The longest sequence that every stage's cache holds, or 0 if the engine would not start."""
    lengths = []
    for rank in parallel_ranks(plan.arguments.tensor_parallel_size, plan.arguments.pipeline_parallel_size):
        own = replace(plan, parallel_rank=rank)
        cost = own.measure_cache(partial(attention.block_bytes, is_on_gpu=False))
        try:
            block_count = budget.estimate(own, own.measure_weights(), cost).block_count
        except ConfigurationError:
            return 0
        lengths.append(cost.layout.longest_sequence(block_count, plan.wanted_length))
    return min(lengths)
