"""Paged attention with no Triton. A kernel takes the sequences that decode, and PyTorch takes the prompts.

A step in which every sequence decodes reads nothing back, so a graph can hold it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.ops.cuda.nvrtc_modules import WARPS, Constants, load_kernels
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.torch_attention import TorchAttention
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm

# The fewest keys that are worth a block of threads.
_SHORTEST_SPAN = 128
_MOST_SPLITS = 32
# Decoding waits on memory, and needs several blocks on a multiprocessor to keep it busy.
_BLOCKS_PER_MULTIPROCESSOR = 4


class NvrtcRope:
    def __init__(self, target: Target, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> None:
        self._spec, self._scales = spec, (float(cache.key_scale), float(cache.value_scale))
        self._norms = [*(_norm_table(norm).to(target.device) for norm in head_norms), None, None, None][:3]
        [self._launch] = load_kernels(target.device, "rope.cu", ("rope",), _constants(target, spec, cache))

    def __call__(self, qkv: Tensor, angles: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Writes the keys and the values, and gives the queries as [tokens, heads, head size]."""
        spec = self._spec
        queries = qkv.new_empty(len(qkv), spec.query_heads, spec.head_size)
        grid = (len(qkv), -(-(spec.query_heads + 2 * spec.kv_heads) // WARPS))
        inputs = (qkv.contiguous(), angles.contiguous(), slots)
        self._launch(grid, *inputs, queries, keys, values, *self._norms, angles.shape[1] // 2, *self._scales)
        return queries


class NvrtcAttention(TorchAttention):
    def __init__(
        self,
        target: Target,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm] = (),
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__(target, spec, cache, sinks=sinks)
        self._rope = NvrtcRope(target, spec, cache, head_norms)
        self._wanted_blocks = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessor_count
        group, octets = spec.query_heads // spec.kv_heads, -(-spec.head_size // 8)
        # A thread has registers for 32 columns of queries, over all of its heads.
        tiles = -(-group // (4 if octets <= 32 else 2))
        self._head_tiles = tiles * spec.kv_heads
        constants = {
            **_constants(target, spec, cache),
            "HEADS": -(-group // tiles),
            "LANES": min(32, 1 << (octets - 1).bit_length()),
            "BLOCK_SIZE": cache.block_size,
            "WINDOW": spec.window or 0,
            "HAS_SOFT_CAP": bool(spec.soft_cap),
            "SHORTEST_SPAN": _SHORTEST_SPAN,
        }
        self._attend, self._merge = load_kernels(target.device, "attention.cu", ("attend", "merge"), constants)

    def write(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        return self._rope(qkv, angles, batch.group_slots(self._cache_spec.group, len(qkv)), *self._cache.pages)

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        spec, cache, count = self._spec, self._cache_spec, len(batch.sequence_lengths)
        queries = queries.contiguous()
        # Every sequence has a token.
        output = torch.empty_like(queries) if len(queries) == count else self._attend_spans(queries, batch, 2)
        # Lengths are on the device, but no sequence has more blocks than the batch.
        most_keys = min(len(batch.block_ids) * cache.block_size, spec.window or 2**31)
        wanted = self._wanted_blocks // max(1, count * self._head_tiles)
        splits = max(1, min(wanted, -(-most_keys // _SHORTEST_SPAN), _MOST_SPLITS))
        partials = queries.new_empty(count, spec.query_heads, splits, spec.head_size + 2, dtype=torch.float32)
        lists = (batch.query_starts, batch.sequence_lengths, batch.group_block_starts(cache.group), batch.block_ids)
        cap = float(spec.soft_cap or 1)
        scale = spec.scale * cache.key_scale / cap
        self._attend((self._head_tiles, splits, count), queries, *self._cache.pages, partials, *lists, scale, cap)
        grid = (spec.query_heads, count)
        self._merge(grid, partials, batch.query_starts, self._sinks, output, splits, float(cache.value_scale))
        return output.flatten(1)


def _constants(target: Target, spec: AttentionSpec, cache: CacheSpec) -> Constants:
    heads = {"QUERY_HEADS": spec.query_heads, "KV_HEADS": spec.kv_heads, "HEAD_SIZE": spec.head_size}
    return {"INPUT": target.dtype, "CACHE": cache.dtype, **heads}


def _norm_table(norm: Norm) -> Tensor:
    bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    return torch.cat([norm.weight.float().cpu(), bias.float().cpu(), torch.tensor([norm.epsilon, norm.centers])])
