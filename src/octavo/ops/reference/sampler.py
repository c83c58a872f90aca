"""Sampling from one row of logits, by sorting it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo.ops.interface import RowLogprobs
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, SampleRequest


def sample(logits: Tensor, sample_request: SampleRequest) -> int:
    if not logits.isfinite().all():
        return LOGITS_NOT_FINITE
    logits = _edit(logits, sample_request)
    best = logits.max()
    if best == -torch.inf:
        return NO_TOKEN_ALLOWED
    if sample_request.temperature == 0:
        return int(logits.argmax())

    weights = ((logits.double() - best) / sample_request.temperature).exp()
    weights[weights < sample_request.min_p] = 0
    if 0 < sample_request.top_k < len(logits):
        weights[logits < logits.topk(sample_request.top_k).values[-1]] = 0
    if sample_request.top_p < 1:
        ranked = weights.sort(descending=True).values
        covered = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(covered, sample_request.top_p * covered[-1])]] = 0
    covered = weights.cumsum(0)
    return int(torch.searchsorted(covered, sample_request.uniform * covered[-1], right=True))


def _edit(logits: Tensor, sample_request: SampleRequest) -> Tensor:
    logits = logits.clone()
    if sample_request.bias is not None:
        logits.index_add_(0, torch.tensor(sample_request.bias.token_ids), torch.tensor(sample_request.bias.values))
    if sample_request.penalties is not None:
        token_ids, factor = torch.tensor(sample_request.penalties.token_ids).long(), sample_request.penalties.repetition
        before, limit = logits[token_ids], torch.finfo(torch.float32).max
        after = torch.where(before > 0, before / factor, before * factor) - torch.tensor(
            sample_request.penalties.values
        )
        logits[token_ids] = torch.where(before == -torch.inf, before, after.clamp(-limit, limit))
    if sample_request.allowed_bits is not None:
        allowed = (torch.tensor(sample_request.allowed_bits)[:, None] >> torch.arange(32)) & 1
        logits[allowed.flatten()[: len(logits)] == 0] = -torch.inf
    return logits


def logprobs(logits: Tensor, token_id: int, top_count: int) -> RowLogprobs:
    if not logits.isfinite().all():
        return math.nan, 0, [], []
    values = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[:top_count]
    return (
        float(values[token_id]),
        1 + int((logits > logits[token_id]).sum()),
        top.tolist(),
        values[top].tolist(),
    )
