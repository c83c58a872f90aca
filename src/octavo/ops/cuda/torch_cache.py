"""Rope and a paged cache in plain PyTorch. Nothing here waits for the GPU, so a CUDA graph can hold it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm, PagedAttention
from octavo.ops.reference.attention import saturation_limit, split_and_rotate
from octavo.ops.reference.norm import normalizer


class TorchCache:
    def __init__(self, target: Target, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> None:
        self._target, self._spec, self._cache_spec = target, spec, cache
        self._head_norms = [normalizer(norm, target.device) for norm in head_norms]
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        # The old cache goes first: both may not fit.
        self._bytes = torch.empty(0)
        self.pages = (self._bytes, self._bytes)
        spec, cache = self._spec, self._cache_spec
        # A spare block at the end takes the writes of padding, whose slot is -1.
        slot_count = (block_count + 1) * cache.block_size
        # As bytes, because not every release of PyTorch can index float8.
        shape = (2, slot_count, spec.kv_heads, spec.head_size * cache.dtype.itemsize)
        self._bytes = torch.zeros(shape, dtype=torch.uint8, device=self._target.device)
        # Each is [blocks, block size, KV heads, head size].
        keys, values = self._bytes.view(cache.dtype).unflatten(1, (-1, cache.block_size))
        self.pages = (keys, values)

    def share_memory(self, owner: TorchCache) -> None:
        self._bytes, self.pages = owner._bytes, owner.pages

    def write(self, qkv: Tensor, angles: Tensor, slots: Tensor) -> Tensor:
        """Rotates, stores the keys and the values, and gives the queries as [tokens, heads, head size]."""
        cache = self._cache_spec
        queries, keys, values = split_and_rotate(self._spec, qkv.float(), angles, self._head_norms)
        limit = saturation_limit(cache.dtype)
        entries = torch.stack([keys / cache.key_scale, values / cache.value_scale]).clamp_(-limit, limit)
        self._words()[:, slots.long()] = entries.to(cache.dtype).view(self._word_type)
        return queries.to(self._target.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values at `slots`, in the type of activations and still divided by their scales."""
        keys, values = self._words()[:, slots].view(self._cache_spec.dtype).to(self._target.dtype)
        return keys, values

    @property
    def _word_type(self) -> torch.dtype:
        """Indexing moves an element a thread, so wider is faster."""
        return torch.uint8 if self._bytes.shape[-1] % 8 else torch.int64

    def _words(self) -> Tensor:
        return self._bytes.view(self._word_type)


class CudaAttention(PagedAttention):
    """Every kernel keeps its blocks in a `TorchCache`, so layers can share memory whichever kernels they use."""

    def __init__(self, target: Target, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> None:
        self._spec, self._cache_spec = spec, cache
        self._cache = TorchCache(target, spec, cache, head_norms)

    def allocate(self, block_count: int) -> None:
        self._cache.allocate(block_count)

    def share_memory(self, owner: PagedAttention) -> None:
        assert isinstance(owner, CudaAttention)
        self._cache.share_memory(owner._cache)

    def attend_output_rows(self, queries: Tensor, batch: Batch) -> Tensor:
        """The other rows attend too, with queries of zero. No row may be named twice."""
        if not len(queries):
            return queries.flatten(1)
        rows = batch.output_rows.long()
        every_row = queries.new_zeros(len(batch.token_ids), *queries.shape[1:])
        attended: Tensor = self.attend(every_row.index_copy_(0, rows, queries), batch)
        return attended[rows]
