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
    return rotate(queries, angles), rotate(keys, angles), head_norms[2](values) if head_norms[2:] else values


def attend_packed(
    spec: AttentionSpec,
    qkv: Tensor,
    angles: Tensor,
    starts: Tensor,
    head_norms: Sequence[Callable[[Tensor], Tensor]] = (),
    advance: Callable[[], None] = lambda: None,
) -> Tensor:
    queries, keys, values = split_and_rotate(spec, qkv, angles, head_norms)
    indices = torch.arange(len(qkv), device=qkv.device)
    output = torch.empty_like(queries)
    for start, end in pairwise(starts.tolist()):
        for first in range(start, end, _QUERIES_AT_ONCE):
            rows = slice(first, min(end, first + _QUERIES_AT_ONCE))
            visible = (indices[rows, None] - indices[start:end]).abs() < spec.window if spec.window else None
            output[rows] = attend(spec, queries[rows], keys[start:end], values[start:end], visible)
            advance()
    return output.flatten(1)


def block_bytes(spec: AttentionSpec, cache: CacheSpec, *, is_on_gpu: bool) -> int:
    has_token_scales = cache.dtype == torch.float16 and not is_on_gpu
    head_bytes = spec.head_size * cache.dtype.itemsize + has_token_scales * torch.bfloat16.itemsize
    return 2 * cache.block_size * spec.kv_heads * head_bytes


def saturation_limit(dtype: torch.dtype) -> float:
    """FP8 saturates, as in vLLM. A wider type overflows, so that the request fails and gives no wrong answer."""
    return torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf


def choose_token_scales(heads: Tensor) -> Tensor:
    """For each head, the power of two by which it is divided to fit float16. It is 1 for an ordinary one."""
    largest = heads.abs().amax(-1, keepdim=True)
    is_ordinary = (largest == 0) | ((largest >= 2**-8) & (largest <= 65504))
    return torch.where(is_ordinary, 1, 2.0 ** (largest.clamp(min=2**-100).frexp().exponent - 15))


class ReferenceAttention(PagedAttention):
    def __init__(
        self,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm],
        sinks: Tensor | None,
        device: torch.device,
        advance: Callable[[], None],
    ) -> None:
        self._advance = advance
        self._device = device
        self._head_norms = [normalizer(norm, device) for norm in head_norms]
        self._sinks = None if sinks is None else sinks.to(device, torch.float32, copy=True)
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
        self._token_scales = None
        if cache.dtype == torch.float16:
            self._token_scales = cache.new_empty((*shape[:-1], 1), dtype=torch.bfloat16)

    def share_memory(self, owner: PagedAttention) -> None:
        assert isinstance(owner, ReferenceAttention)
        self._cache, self._token_scales = owner._cache, owner._token_scales

    def write(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        spec, dtype = self._spec, self._cache_spec.dtype
        queries, keys, values = split_and_rotate(spec, qkv, angles, self._head_norms)
        slots = batch.group_slots(self._cache_spec.group, len(qkv)).long()
        entries, limit = torch.stack([keys, values], dim=1) / self._scales, saturation_limit(dtype)
        if self._token_scales is not None:
            scales = choose_token_scales(entries)
            self._token_scales[slots] = scales.bfloat16()
            entries /= scales
        self._cache[slots] = entries.clamp(-limit, limit).to(dtype).view(torch.uint8)
        return queries

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        spec, block_size, dtype = self._spec, self._cache_spec.block_size, self._cache_spec.dtype
        query_starts, block_starts = (
            batch.query_starts.tolist(),
            batch.group_block_starts(self._cache_spec.group).tolist(),
        )
        output = torch.empty_like(queries)
        for index, length in enumerate(batch.sequence_lengths.tolist()):
            rows = slice(query_starts[index], query_starts[index + 1])
            first_query = length - (rows.stop - rows.start)
            positions = torch.arange(max(0, first_query + 1 - (spec.window or length)), length, device=self._device)
            blocks = batch.block_ids[block_starts[index] + positions // block_size].long()
            slots = blocks * block_size + positions % block_size
            cached = self._cache[slots].view(dtype).float() * self._scales
            if self._token_scales is not None:
                cached *= self._token_scales[slots]
            own = torch.arange(first_query, length, device=self._device)[:, None]
            ends = batch.visible_ends[rows, None] if spec.sees_whole_images and len(batch.visible_ends) else own + 1
            visible = (positions < ends) & (own - positions < (spec.window or length))
            output[rows] = attend(spec, queries[rows], cached[:, 0], cached[:, 1], visible, self._sinks)
            self._advance()
        return output.flatten(1)

    def attend_output_rows(self, queries: Tensor, batch: Batch) -> Tensor:
        rows = batch.output_rows.long()
        every_row = queries.new_zeros(len(batch.token_ids), *queries.shape[1:])
        return self.attend(every_row.index_copy(0, rows, queries), batch)[rows]


def attend(
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    grouped = queries.unflatten(1, (spec.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)], dim=3)
    weights = scores.softmax(dim=3)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
