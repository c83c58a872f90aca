"""Paged attention, one sequence at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm, PagedAttention
from octavo.ops.reference.norm import normalizer

# Bounds the table of scores.
_QUERIES_AT_ONCE = 512


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Turn dimension i with dimension i + pairs, for heads [tokens, heads, size] and angles [tokens, 2 * pairs]."""
    pairs = angles.shape[1] // 2
    cosine, sine = angles[:, None, :pairs], angles[:, None, pairs:]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=2)


def split_and_rotate(
    spec: AttentionSpec, qkv: Tensor, angles: Tensor, head_norms: Sequence[Callable[[Tensor], Tensor]] = ()
) -> tuple[Tensor, Tensor, Tensor]:
    heads = qkv.reshape(len(qkv), spec.query_heads + 2 * spec.kv_heads, spec.head_size)
    queries, keys, values = heads.split([spec.query_heads, spec.kv_heads, spec.kv_heads], dim=1)
    if head_norms:
        queries, keys = head_norms[0](queries), head_norms[1](keys)
    return rotate(queries, angles), rotate(keys, angles), values


def attend_packed(spec: AttentionSpec, qkv: Tensor, angles: Tensor, starts: Tensor) -> Tensor:
    queries, keys, values = split_and_rotate(spec, qkv, angles)
    output = torch.empty_like(queries)
    for start, end in pairwise(starts.tolist()):
        for first in range(start, end, _QUERIES_AT_ONCE):
            rows = slice(first, min(end, first + _QUERIES_AT_ONCE))
            output[rows] = attend(spec, queries[rows], keys[start:end], values[start:end], None)
    return output.flatten(1)


class ReferenceAttention(PagedAttention):
    def __init__(self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm], device: torch.device) -> None:
        self._device = device
        self._head_norms = [normalizer(norm, device) for norm in head_norms]
        self._spec = spec
        self._cache_spec = cache
        self._scales = torch.tensor([cache.key_scale, cache.value_scale], device=device)[:, None, None]
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        shape = (block_count * self._cache_spec.block_size, 2, self._spec.kv_heads, self._spec.head_size)
        # Not zeroed, so that the system commits it as it is written.
        cache = torch.empty(shape, dtype=self._cache_spec.dtype, device=self._device)
        # As bytes, because not every release of PyTorch can index float8.
        self._cache = cache.view(torch.uint8)

    def __call__(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        spec, block_size, dtype = self._spec, self._cache_spec.block_size, self._cache_spec.dtype
        queries, keys, values = split_and_rotate(spec, qkv, angles, self._head_norms)
        limit = torch.finfo(dtype).max
        entries = (torch.stack([keys, values], dim=1) / self._scales).clamp(-limit, limit)
        self._cache[batch.slots.long()] = entries.to(dtype).view(torch.uint8)

        query_starts, block_starts = batch.query_starts.tolist(), batch.block_starts.tolist()
        output = torch.empty_like(queries)
        for index, length in enumerate(batch.sequence_lengths.tolist()):
            rows = slice(query_starts[index], query_starts[index + 1])
            first_query = length - (rows.stop - rows.start)
            positions = torch.arange(max(0, first_query + 1 - (spec.window or length)), length, device=self._device)
            blocks = batch.block_ids[block_starts[index] + positions // block_size].long()
            cached = self._cache[blocks * block_size + positions % block_size].view(dtype).float() * self._scales
            distances = torch.arange(first_query, length, device=self._device)[:, None] - positions
            visible = (distances >= 0) & (distances < (spec.window or length))
            output[rows] = attend(spec, queries[rows], cached[:, 0], cached[:, 1], visible)
        return output.flatten(1)


def attend(spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    grouped = queries.unflatten(1, (spec.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    weights = (scores if visible is None else scores.masked_fill(~visible, -torch.inf)).softmax(dim=3)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
