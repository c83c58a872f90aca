"""Binds attention, paged and packed, to the native ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.ops.cpu import _native
from octavo.ops.cpu.layer import NativeLayer, float_list, native_norm
from octavo.ops.cpu.packing import dtype_name
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm, PagedAttention, Value


class NativeAttention(PagedAttention):
    def __init__(
        self,
        context: _native.Context,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm],
        sinks: torch.Tensor | None,
    ) -> None:
        self._cache = kv_cache(spec, cache)
        self._sees_whole_images = spec.sees_whole_images
        norms, options = [native_norm(norm) for norm in head_norms], _options(spec, sinks, is_causal=True)
        self._rope_and_cache = NativeLayer(context, _native.rope_and_cache(self._cache, spec.query_heads, norms))
        self._attend = NativeLayer(context, _native.paged_attention(self._cache, options, takes_rows=False))
        self._attend_rows = NativeLayer(context, _native.paged_attention(self._cache, options, takes_rows=True))

    def allocate(self, block_count: int) -> None:
        self._cache.allocate(block_count)

    def share_memory(self, owner: PagedAttention) -> None:
        assert isinstance(owner, NativeAttention)
        self._cache.share_memory(owner._cache)

    def memory(self) -> NDArray[np.uint8]:
        return self._cache.memory()

    def write(self, qkv: Value, angles: Value, batch: Batch) -> Value:
        return self._rope_and_cache(qkv, angles, batch.slots)

    def attend(self, queries: Value, batch: Batch) -> Value:
        return self._attend(queries, *self._lists(batch))

    def attend_output_rows(self, queries: Value, batch: Batch) -> Value:
        return self._attend_rows(queries, *self._lists(batch), batch.output_rows)

    def _lists(self, batch: Batch) -> list[Value]:
        lists = [batch.query_starts, batch.sequence_lengths, batch.block_starts, batch.block_ids]
        return [*lists, batch.visible_ends] if self._sees_whole_images else lists


def packed_attention(pages: _native.KvCache, spec: AttentionSpec, head_norms: Sequence[Norm]) -> _native.Op:
    norms = [native_norm(norm) for norm in head_norms]
    return _native.packed_attention(pages, _options(spec, None, is_causal=False), norms)


def kv_cache(spec: AttentionSpec, cache: CacheSpec) -> _native.KvCache:
    cache_type = _native.CacheType[dtype_name(cache.dtype)]
    return _native.KvCache(
        cache_type, spec.kv_heads, spec.head_size, cache.block_size, cache.key_scale, cache.value_scale, cache.group
    )


def _options(spec: AttentionSpec, sinks: torch.Tensor | None, *, is_causal: bool) -> _native.AttentionOptions:
    if spec.has_sinks != (sinks is not None):
        raise ValueError("Attention takes sinks if its spec has them, and only then. Packed attention takes none.")
    takes_visible_ends = is_causal and spec.sees_whole_images
    return _native.AttentionOptions(
        spec.query_heads,
        spec.scale,
        spec.window or 0,
        spec.soft_cap or 0,
        is_causal,
        takes_visible_ends,
        float_list(sinks),
    )
