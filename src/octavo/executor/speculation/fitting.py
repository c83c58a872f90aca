"""Adds a model's draft head to its plan, and gives up a default whose memory would cost a start or a request."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from octavo.common.logs import logger
from octavo.config.cache_size import is_size_given
from octavo.config.rank import parallel_ranks
from octavo.errors import ConfigurationError
from octavo.executor.loading.draft_heads import find_draft_head, find_obstacle
from octavo.executor.loading.memory import HostBudget
from octavo.executor.loading.plan import ModelPlan
from octavo.ops.interface import AttentionSpec, CacheSpec
from octavo.ops.reference import attention

# A cache whose size follows the free memory varies by this much from start to start.
_TOLERATED_LOSS = 0.03
# A draft head's layer takes a share of every block. That is worth it while sequences can still be this long.
_AMPLE_LENGTH = 32_768


def fit_speculation(plan: ModelPlan) -> ModelPlan:
    """For the driver's plan. The ranks learn of the decision from the arguments."""
    return _add_draft_head(_fit_states(plan))


def _fit_states(plan: ModelPlan) -> ModelPlan:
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


def _add_draft_head(plan: ModelPlan) -> ModelPlan:
    arguments, speculation = plan.arguments, plan.speculation
    if speculation is None or (arguments.speculative_config and speculation.method != "mtp"):
        return plan
    head, obstacle = find_draft_head(plan.model, plan.spec), find_obstacle(arguments, plan.choice)
    drafting = replace(plan, draft_head=head)
    if arguments.speculative_config:
        if head is None or obstacle:
            absence = (
                f"{plan.source.name} has no draft head that Octavo can run. Qwen3.5, Qwen3-Next and GLM-4.5 have one "
                "as native models, unless a fine-tune or a converter has dropped its tensors"
            )
            raise ConfigurationError(f'In speculative_config: {obstacle or absence}. Use "method": "ngram".')
        return drafting
    if head is None:
        return plan
    if obstacle := obstacle or _find_shortage(drafting, plan):
        logger.info("not using the model's draft head, since %s", obstacle)
        return plan
    return drafting


def _find_shortage(drafting: ModelPlan, plan: ModelPlan) -> str | None:
    budget = HostBudget.measure()
    if drafting.measure_weights() >= budget.available:
        return "there is no memory for its weights"
    needed = _find_longest(plan, budget)
    if not is_size_given(plan.arguments):
        needed = min(int(needed * (1 - _TOLERATED_LOSS)), _AMPLE_LENGTH)
    if _find_longest(drafting, budget) < max(needed, 1):
        return "its memory would shorten the longest sequence"
    return None


def _find_longest(plan: ModelPlan, budget: HostBudget) -> int:
    """The longest sequence that every stage's cache holds, or 0 if the engine would not start."""
    lengths = []
    for rank in parallel_ranks(plan.arguments.tensor_parallel_size, plan.arguments.pipeline_parallel_size):
        own = replace(plan, parallel_rank=rank)
        cost = own.measure_cache(partial(_measure_block, plan.choice.backend))
        try:
            block_count = budget.estimate(own, own.measure_weights(), cost).block_count
        except ConfigurationError:
            return 0
        lengths.append(cost.layout.longest_sequence(block_count, plan.wanted_length))
    return min(lengths)


def _measure_block(backend: str, spec: AttentionSpec, cache: CacheSpec) -> int:
    """To the byte, since a size may have been given that only just fits."""
    if backend != "cpu":
        return attention.block_bytes(spec, cache, is_on_gpu=False)
    from octavo.ops.cpu.attention import kv_cache

    return kv_cache(spec, cache).block_bytes
