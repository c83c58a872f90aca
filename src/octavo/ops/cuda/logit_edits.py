"""Applies the biases, penalties and masks of many requests at once, on the logits' device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from octavo.ops.cuda.upload import upload
from octavo.ops.sample_request import Bias, Penalties, SampleRequest


def check_token_ids(token_ids: ArrayLike, vocabulary_size: int) -> None:
    """On a GPU, an index out of range would end the whole CUDA context."""
    ids = np.asarray(token_ids)
    if len(outside := ids[(ids < 0) | (ids >= vocabulary_size)]):
        raise ValueError(f"Token {outside[0]} is outside the vocabulary of {vocabulary_size} tokens.")


def edit_logits(logits: Tensor, sample_requests: Sequence[SampleRequest]) -> None:
    """In place. Row i of `logits`, which is contiguous float32, belongs to request i."""
    device, flat = logits.device, logits.view(-1)
    if biases := {
        row: sample_request.bias
        for row, sample_request in enumerate(sample_requests)
        if sample_request.bias is not None
    }:
        flat.index_add_(0, *_entries(logits, biases))
    if penalties := {
        row: sample_request.penalties
        for row, sample_request in enumerate(sample_requests)
        if sample_request.penalties is not None
    }:
        indices, values = _entries(logits, penalties)
        tables = penalties.values()
        factors = np.repeat([table.repetition for table in tables], [len(table.token_ids) for table in tables])
        before, factor, limit = flat[indices], upload(factors, np.float32, device), torch.finfo(torch.float32).max
        after = torch.where(before > 0, before / factor, before * factor) - values
        flat[indices] = torch.where(before == -torch.inf, before, after.clamp(-limit, limit))
    if masks := {
        row: sample_request.allowed_bits
        for row, sample_request in enumerate(sample_requests)
        if sample_request.allowed_bits is not None
    }:
        size = logits.shape[1]
        words = upload([bits[: -(-size // 32)] for bits in masks.values()], np.int32, device)
        allowed = (words.view(torch.uint8)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
        rows = upload(list(masks), np.int64, device)
        logits[rows] = logits[rows].masked_fill_(allowed.flatten(1)[:, :size] == 0, -torch.inf)


def _entries(logits: Tensor, edits: dict[int, Bias] | dict[int, Penalties]) -> tuple[Tensor, Tensor]:
    """The indices in the flattened logits, and the value for each."""
    size = logits.shape[1]
    token_ids = np.concatenate([edit.token_ids for edit in edits.values()])
    check_token_ids(token_ids, size)
    rows = np.repeat(np.array(list(edits), np.int64), [len(edit.token_ids) for edit in edits.values()])
    values = np.concatenate([edit.values for edit in edits.values()])
    return upload(rows * size + token_ids, np.int64, logits.device), upload(values, np.float32, logits.device)
