"""Chooses the number of draft tokens for each sequence that gives the most tokens a second."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.proposer import DraftCandidate

# A draft token with less chance than this gains less than the error of the costs.
_LEAST_CHANCE = 0.1
# Likewise, the whole plan must beat plain decoding by a margin. It grows with the load, because the costs of large
# steps are learnt from prompts, whose tokens need no logits and no sampling.
_MARGIN, _MARGIN_PER_SEQUENCE, _LARGEST_MARGIN = 0.015, 0.015, 0.25
# In plain steps. A model that is too slow for the gap anyway would otherwise never have drafts.
_SLOWEST_STREAMED_STEP = 2


def can_pay(costs: StepCosts, *, sampled_count: int, token_count: int, budget: int) -> bool:
    """Whether even drafts that are all right would gain anything. In a step that is bound by arithmetic, none do."""
    plain_cost = costs.estimate(sampled_count)
    return costs.least_slope(token_count, budget) * sampled_count * (1 + _margin(sampled_count)) <= plain_cost


def choose_lengths(
    candidates: Sequence[DraftCandidate],
    costs: StepCosts,
    drafting_cost: Callable[[int, int], float],
    *,
    sampled_count: int,
    token_count: int,
    budget: int,
    gap: float = 0.0,
) -> None:
    """Set each candidate's `length`. Without drafts the step has `token_count` tokens, and makes `sampled_count`.

    `gap` is the seconds that a step beside a stream should take, or 0 for any.
    """
    plain_cost = costs.estimate(sampled_count)
    if not plain_cost:
        return
    least_chance = max(_LEAST_CHANCE, costs.least_slope(token_count, budget) * sampled_count / plain_cost)
    drafts = []
    for index, candidate in enumerate(candidates):
        chance = 1.0
        for depth, next_chance in enumerate(candidate.chances, 1):
            chance *= next_chance
            if chance < least_chance:
                break
            drafts.append((-chance, depth, index))
    if not drafts:
        return
    # The likeliest first, which keeps each sequence's in their order.
    drafts = sorted(drafts)[:budget]

    # Prompts in the step are read whatever is chosen, so their time is left out.
    fixed_cost = plain_cost - costs.estimate(token_count)
    expected, deepest = float(sampled_count), 0
    most_seconds = max(gap, _SLOWEST_STREAMED_STEP * plain_cost) if gap else math.inf
    best_rate, best_count = (1 + _margin(sampled_count)) * sampled_count / plain_cost, 0
    for count, (negated_chance, depth, index) in enumerate(drafts, 1):
        expected -= negated_chance
        deepest = max(deepest, depth)
        if depth == 1:
            fixed_cost += candidates[index].entry_cost
        if (seconds := costs.estimate(token_count + count)) > most_seconds:
            break
        rate = expected / (fixed_cost + seconds + drafting_cost(deepest, count))
        if rate > best_rate:
            best_rate, best_count = rate, count
    for _, depth, index in drafts[:best_count]:
        candidates[index].length = depth


def _margin(sampled_count: int) -> float:
    return min(_MARGIN + _MARGIN_PER_SEQUENCE * sampled_count, _LARGEST_MARGIN)
