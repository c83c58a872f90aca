"""Samples a whole step on the device, with one transfer back."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from octavo.ops.cuda import flashinfer_calls
from octavo.ops.cuda.logit_edits import check_token_ids, edit_logits
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.upload import upload
from octavo.ops.interface import RowLogprobs
from octavo.ops.sample_request import LOGITS_NOT_FINITE, NO_TOKEN_ALLOWED, SampleRequest

# Bounds the working memory, which is about 40 bytes a logit when rows are sorted.
_LOGITS_AT_ONCE = 1 << 23
# Weights are summed as integers. A parallel sum of floats has no fixed order, and may even step at a token of weight 0.
_WEIGHT_OF_BEST = 2.0**40
# Up to this top_k, selecting is cheaper than sorting the row.
_SELECTED_LIMIT = 1024
_FLOAT32 = torch.finfo(torch.float32)

# Edited logits, of which each row has a finite one, and their sample requests -> tokens
_Method: TypeAlias = Callable[[Tensor, Sequence[SampleRequest]], Tensor]


class DeviceSampler:
    def __init__(self, target: Target, *, uses_flashinfer: bool) -> None:
        self._device = target.device
        self._uses_flashinfer = uses_flashinfer

    def sample(self, logits: Tensor, sample_requests: Sequence[SampleRequest]) -> list[int]:
        size = logits.shape[1]
        groups: dict[_Method, list[int]] = defaultdict(list)
        for index, sample_request in enumerate(sample_requests):
            groups[self._method(sample_request, size)].append(index)
        tokens = torch.empty(len(sample_requests), dtype=torch.int64, device=self._device)
        stride = max(1, _LOGITS_AT_ONCE // size)
        for method, indices in groups.items():
            for first in range(0, len(indices), stride):
                chosen = indices[first : first + stride]
                own_sample_requests = [sample_requests[index] for index in chosen]
                targets, rows = upload(
                    [chosen, [sample_request.row for sample_request in own_sample_requests]], np.int64, self._device
                )
                tokens[targets] = _sample_rows(method, logits[rows].float().contiguous(), own_sample_requests)
        return tokens.tolist()

    def _method(self, sample_request: SampleRequest, size: int) -> _Method:
        if sample_request.temperature == 0:
            return _take_best
        top_k = _top_k(sample_request, size)
        if top_k == size and sample_request.top_p >= 1:
            return _sample_from_all
        # FlashInfer's random numbers depend on a row's index in the batch, so a seed would not repeat.
        if self._uses_flashinfer and not sample_request.is_seeded:
            return _sample_by_rejection
        return _sample_from_selected if top_k <= _SELECTED_LIMIT else _sample_from_sorted

    def logprobs(self, logits: Tensor, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        if not queries:
            return []
        size = logits.shape[1]
        check_token_ids([token_id for _, token_id, _ in queries], size)
        # Those that want most come first, so that one greedy query does not widen every piece.
        order = sorted(range(len(queries)), key=lambda index: -queries[index][2])
        stride, tables = max(1, _LOGITS_AT_ONCE // size), []
        for first in range(0, len(order), stride):
            piece = [queries[index] for index in order[first : first + stride]]
            rows, token_ids, _ = upload(piece, np.int64, self._device).T
            tables.append(_score(logits[rows].float(), token_ids[:, None], min(size, piece[0][2])))
        parts = torch.cat([table.flatten() for table in tables]).cpu().split([table.numel() for table in tables])
        lines = [line for part, table in zip(parts, tables, strict=True) for line in part.view(table.shape).numpy()]

        results: list[RowLogprobs] = [(math.nan, 0, [], []) for _ in queries]
        for index, line in zip(order, lines, strict=True):
            if line[1]:
                top_ids, top_values = line[2:].reshape(2, -1)[:, : queries[index][2]]
                results[index] = (float(line[0]), int(line[1]), top_ids.astype(int).tolist(), top_values.tolist())
        return results


def _sample_rows(method: _Method, logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    is_broken = ~logits.isfinite().all(1)
    edit_logits(logits, sample_requests)
    is_empty = logits.amax(1) == -torch.inf
    # Rows that failed still go through the kernels, so they must be harmless.
    logits.masked_fill_((is_broken | is_empty)[:, None], 0)
    return (
        method(logits, sample_requests)
        .masked_fill_(is_empty, NO_TOKEN_ALLOWED)
        .masked_fill_(is_broken, LOGITS_NOT_FINITE)
    )


def _top_k(sample_request: SampleRequest, size: int) -> int:
    return sample_request.top_k if 0 < sample_request.top_k < size else size


class _Settings:
    """Each is a column, with a row for each sample request."""

    def __init__(self, logits: Tensor, sample_requests: Sequence[SampleRequest]) -> None:
        size = logits.shape[1]
        table = [
            (
                sample_request.temperature,
                sample_request.min_p,
                _top_k(sample_request, size),
                sample_request.top_p,
                sample_request.uniform,
            )
            for sample_request in sample_requests
        ]
        temperature, min_p, top_k, self.top_p, self.uniform = upload(table, np.float64, logits.device).T[:, :, None]
        self.top_k = top_k.long()
        self._temperature, self._min_p = temperature.clamp(_FLOAT32.tiny, _FLOAT32.max).float(), min_p.float()
        self._best = logits.amax(1, keepdim=True)

    def weights(self, logits: Tensor) -> Tensor:
        """After the temperature and min_p. The best token has 1."""
        weights = (logits - self._best).div_(self._temperature).exp_()
        return weights.masked_fill_(weights < self._min_p, 0)

    def whole_weights(self, logits: Tensor) -> Tensor:
        return self.weights(logits).mul_(_WEIGHT_OF_BEST).long()

    def pick(self, whole_weights: Tensor) -> Tensor:
        covered = whole_weights.cumsum_(1)
        total = covered[:, -1:]
        point = torch.minimum((self.uniform * total).long(), total - 1)
        return torch.searchsorted(covered, point.contiguous(), right=True)[:, 0]


def _take_best(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    return logits.argmax(1)


def _sample_from_all(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    settings = _Settings(logits, sample_requests)
    return settings.pick(settings.whole_weights(logits))


def _sample_from_selected(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    return _sample_from_ranked(
        logits,
        sample_requests,
        logits.topk(max(_top_k(sample_request, logits.shape[1]) for sample_request in sample_requests)).values,
    )


def _sample_from_sorted(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    return _sample_from_ranked(logits, sample_requests, logits.sort(descending=True).values)


def _sample_from_ranked(logits: Tensor, sample_requests: Sequence[SampleRequest], ranked: Tensor) -> Tensor:
    """`ranked` holds each row's best logits in order, as far as its top_k at least."""
    settings = _Settings(logits, sample_requests)
    last = settings.top_k - 1
    weights = settings.whole_weights(logits).masked_fill_(logits < ranked.gather(1, last), 0)
    wanted = (settings.top_p * weights.sum(1, keepdim=True)).ceil().long()
    # The total counts the ties with top_k's last token, so the search may run past that token.
    last = torch.minimum(last, torch.searchsorted(settings.whole_weights(ranked).cumsum_(1), wanted.contiguous()))
    return settings.pick(weights.masked_fill_(logits < ranked.gather(1, last), 0))


def _sample_by_rejection(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> Tensor:
    settings = _Settings(logits, sample_requests)
    weights = settings.weights(logits)
    has_top_k = any(_top_k(sample_request, logits.shape[1]) < logits.shape[1] for sample_request in sample_requests)
    return flashinfer_calls.sample(
        weights.div_(weights.sum(1, keepdim=True)),
        settings.top_k[:, 0].int() if has_top_k else None,
        settings.top_p[:, 0].float().clamp_(min=_FLOAT32.tiny),
        # From the engine's stream, so that PyTorch's global generator is left alone.
        seed=int(sample_requests[0].uniform * 2**53),
    ).long()


def _score(logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
    """In float64, each row's logprob, rank (0 if it is not finite), likeliest tokens, and their logprobs."""
    logprobs = logits.log_softmax(1)
    ranks = ((logits > logits.gather(1, token_ids)).sum(1, keepdim=True) + 1) * logits.isfinite().all(1, keepdim=True)
    top_ids = _likeliest(logits, top_count) if top_count else token_ids[:, :0]
    columns = (logprobs.gather(1, token_ids), ranks, top_ids, logprobs.gather(1, top_ids))
    return torch.cat([column.double() for column in columns], dim=1)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The lowest id comes first among equals, which `topk` does not promise and 16-bit logits often need."""
    # Adding 0 turns -0 into 0. Then the bits of a float, with a negative one's magnitude flipped, order as integers.
    bits = (logits + 0.0).view(torch.int32)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long().mul_(2**32)
    return keys.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
