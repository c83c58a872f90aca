"""Chooses each token's experts, and weighs them, in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_rowwise import ceil_divide, power_of_two, sigmoid
from octavo.ops.interface import Router, RouterSpec

_LOGITS_PER_PROGRAM = 256


def triton_router(target: Target, spec: RouterSpec, bias: Tensor | None = None, scales: Tensor | None = None) -> Router:
    count, top_count = spec.expert_count, spec.top_count
    open_count = count // spec.group_count * min(spec.top_group_count, spec.group_count)
    if not 1 <= top_count <= open_count:
        raise ValueError(f"a token cannot choose {top_count} of {open_count} experts")
    bias, scales = (None if x is None else x.to(target.device, torch.float32, copy=True) for x in (bias, scales))
    padded = power_of_two(count)
    height = max(1, _LOGITS_PER_PROGRAM // padded)

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        tokens = logits.shape[0]
        if logits.shape[1] != count:
            raise ValueError(f"the router's logits have {logits.shape[1]} columns, and not {count}")
        indices = logits.new_empty((tokens, top_count), dtype=torch.int32)
        weights = logits.new_empty((tokens, top_count), dtype=torch.float32)
        if tokens:
            _choose_experts[(ceil_divide(tokens, height),)](
                logits, indices, weights, bias, scales, logits.stride(0), tokens, float(spec.epsilon),
                count, padded, top_count, spec.group_count, spec.top_group_count, spec.scoring, spec.normalizes, height,
                num_warps=1,
            )  # fmt: skip
        return indices, weights

    return route


@triton.jit(do_not_specialize=["token_count"])
def _choose_experts(
    logits,
    row_experts,
    weights,
    bias,
    scales,
    logits_stride,
    token_count,
    epsilon,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOKENS: tl.constexpr,
):
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    experts = tl.broadcast_to(tl.arange(0, PADDED_EXPERTS)[None, :], (TOKENS, PADDED_EXPERTS))
    is_open = experts < EXPERTS
    own_logits = logits + tl.minimum(tokens, token_count - 1) * logits_stride
    scores = tl.load(own_logits + experts, mask=is_open, other=float("-inf")).to(tl.float32)
    if SCORING == "sigmoid":
        scores = sigmoid(scores)
    else:
        tl.static_assert(SCORING == "softmax")
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    keys = scores
    if bias is not None:
        keys += tl.load(bias + experts, mask=is_open, other=0.0)
    # Even a token whose logits are NaN must name real experts, since their numbers become addresses.
    keys = tl.where(keys > -1e30, keys, -1e30)
    if TOP_GROUPS < GROUPS:
        is_open = _in_best_groups(keys, experts, is_open, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    ranks = tl.full((TOKENS, PADDED_EXPERTS), -1, tl.int32)
    # Unrolled, since the loop crashes the compiler of Triton 3.1.
    for rank in tl.static_range(TOP_COUNT):
        ranks = tl.where(experts == _best(keys, experts, is_open & (ranks < 0)), rank, ranks)
    if NORMALIZES:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0), 1)[:, None] + epsilon
    if scales is not None:
        scores *= tl.load(scales + experts, mask=is_open, other=0.0)
    rows = tokens * TOP_COUNT + ranks
    is_chosen = (ranks >= 0) & (tokens < token_count)
    tl.store(row_experts + rows, experts, mask=is_chosen)
    tl.store(weights + rows, scores, mask=is_chosen)


@triton.jit
def _in_best_groups(keys, experts, is_open, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    groups = experts // SIZE
    totals = keys
    for group in tl.static_range(GROUPS):
        is_member = groups == group
        is_other = is_member & (experts != _best(keys, experts, is_member))
        totals = tl.where(is_member, _highest(keys, is_member) + _highest(keys, is_other), totals)
    is_left = is_open
    for _ in tl.static_range(TOP_GROUPS):
        is_left = is_left & (groups != _best(totals, experts, is_left) // SIZE)
    return is_open ^ is_left


@triton.jit
def _highest(keys, is_candidate):
    return tl.max(tl.where(is_candidate, keys, float("-inf")), 1)[:, None]


@triton.jit
def _best(keys, experts, is_candidate):
    """The first candidate with the highest key."""
    is_best = is_candidate & (keys == _highest(keys, is_candidate))
    return tl.min(tl.where(is_best, experts, experts.shape[1]), 1)[:, None]
