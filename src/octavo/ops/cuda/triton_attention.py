"""Paged and packed attention in Triton: the cache, the tiles and the launches.

Every launch follows from the shapes of tensors alone, so a step can be captured in a graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.torch_cache import CudaAttention
from octavo.ops.cuda.triton_attention_kernels import attend, merge
from octavo.ops.cuda.triton_rope import TritonRope, as_storage
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm

_LARGEST_HEAD = 512
# The least that a matrix product may have along any side.
_SHORTEST_SIDE = 16
_MOST_SPLITS = 64
# The fewest keys that are worth a program of their own. Each is a multiple of every tile of keys.
_DECODE_SPAN = 128
_PREFILL_SPAN = 512
# Decode waits on memory, and needs several programs on a multiprocessor to keep it busy.
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4
# With more output rows than this for each sequence, tiles that share their keys beat a program for each row.
_MOST_LONE_ROWS = 16
_PRODUCT_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_IS_INTERPRETED = not isinstance(attend, triton.JITFunction)


class TritonAttention(CudaAttention):
    def __init__(
        self,
        target: Target,
        spec: AttentionSpec,
        cache: CacheSpec,
        head_norms: Sequence[Norm] = (),
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__(target, spec, cache)
        self._rope = TritonRope(target, spec, head_norms)
        self._prefill = _Launcher(target, spec, cache, sinks, is_decode=False)
        self._decode = _Launcher(target, spec, cache, sinks, is_decode=True)

    def write(self, qkv: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        slots = batch.group_slots(self._cache_spec.group, len(qkv))
        return self._rope.rotate_into_cache(qkv, angles, slots, *self._cache.pages, self._cache_spec)

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        spec, token_count, sequence_count = self._spec, queries.shape[0], batch.sequence_lengths.shape[0]
        output = queries.new_empty((token_count, spec.query_heads * spec.head_size))
        if not token_count:
            return output
        keys, values = self._cache.pages
        tables = queries, as_storage(keys), as_storage(values), output
        lists = (
            batch.query_starts,
            batch.sequence_lengths,
            batch.group_block_starts(self._cache_spec.group),
            batch.block_ids,
        )
        # Every sequence has a token. Those with only one get small tiles and splits of their own, even beside a prompt.
        if token_count > sequence_count:
            self._prefill(*tables, *lists, batch.visible_ends if spec.sees_whole_images else None)
        if token_count == sequence_count or sequence_count > 1:
            self._decode(*tables, *lists)
        return output

    def attend_output_rows(self, queries: Tensor, batch: Batch) -> Tensor:
        rows, starts, sequence_count = batch.output_rows, batch.query_starts, len(batch.sequence_lengths)
        is_decoding = len(batch.token_ids) == sequence_count
        sees_ahead = self._spec.sees_whole_images and len(batch.visible_ends)
        if is_decoding or sees_ahead or not 0 < len(rows) <= _MOST_LONE_ROWS * sequence_count:
            return super().attend_output_rows(queries, batch)
        # Each row decodes, as a sequence that ends with it.
        sequences = torch.searchsorted(starts[1:], rows, right=True)
        lengths = batch.sequence_lengths[sequences] - starts[sequences + 1] + rows + 1
        block_starts = batch.group_block_starts(self._cache_spec.group)[sequences]
        own_starts = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
        output = queries.new_empty((len(rows), self._spec.query_heads * self._spec.head_size))
        keys, values = map(as_storage, self._cache.pages)
        self._decode(queries, keys, values, output, own_starts, lengths, block_starts, batch.block_ids)
        return output


def triton_packed_attention(
    target: Target, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    rope, launch = TritonRope(target, spec, head_norms), _Launcher(target, spec, None, None, is_decode=False)

    def packed_attention(qkv: Tensor, angles: Tensor, starts: Tensor) -> Tensor:
        output = qkv.new_empty((qkv.shape[0], spec.query_heads * spec.head_size))
        if qkv.shape[0]:
            launch(*rope.rotate(qkv, angles), output, starts)
        return output

    return packed_attention


class _Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    # Tiles of keys and values that are fetched ahead.
    buffers: int


class _Launcher:
    """One variant of the kernel, for one layer. Without a cache, it attends within packed segments."""

    def __init__(
        self, target: Target, spec: AttentionSpec, cache: CacheSpec | None, sinks: Tensor | None, *, is_decode: bool
    ) -> None:
        if spec.head_size > _LARGEST_HEAD:
            raise NotImplementedError(
                f"Triton attention takes heads of up to {_LARGEST_HEAD}, not {spec.head_size}. "
                "Use --attention-backend TORCH_SDPA."
            )
        self._target = target
        self._spec = spec
        self._cache_spec = cache
        self._is_decode = is_decode
        self._sinks = None if sinks is None else sinks.to(target.device, torch.float32) * math.log2(math.e)
        self._group = spec.query_heads // spec.kv_heads
        self._width = _padded(spec.head_size)
        stored = cache or CacheSpec(target.dtype, 1)
        self._tiles = _choose_tiles(target, self._width, stored.dtype, self._group if is_decode else None)

        storage, unit = _storage(target, stored.dtype)
        score_scale = spec.scale * stored.key_scale * unit * math.log2(math.e)
        self._scales = (
            score_scale * 2 / spec.soft_cap if spec.soft_cap else score_scale,
            spec.soft_cap * math.log2(math.e) if spec.soft_cap else None,
            stored.value_scale * unit,
        )
        # The interpreter multiplies the bits of bfloat16 as integers.
        is_widened = _IS_INTERPRETED and target.dtype == torch.bfloat16
        self._constants: dict[str, Any] = {
            "GROUP": self._group,
            "HEAD_SIZE": spec.head_size,
            "WIDTH": self._width,
            "BLOCK_SIZE": stored.block_size,
            "WINDOW": spec.window or None,
            "STORAGE": storage,
            "PRODUCT": tl.float32 if is_widened else _PRODUCT_TYPES[target.dtype],
            "IS_DECODE": is_decode,
            "ROWS": self._tiles.rows,
            "KEYS": self._tiles.keys,
            "SHORTEST_SPAN": _DECODE_SPAN if is_decode else _PREFILL_SPAN,
            "num_warps": self._tiles.warps,
            # Triton shares the stages between the block ids and the keys that they lead to.
            "num_stages": 1 + self._tiles.buffers * (2 if cache else 1),
        }

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        output: Tensor,
        query_starts: Tensor,
        sequence_lengths: Tensor | None = None,
        block_starts: Tensor | None = None,
        block_ids: Tensor | None = None,
        visible_ends: Tensor | None = None,
    ) -> None:
        spec, token_count, sequence_count = self._spec, queries.shape[0], query_starts.shape[0] - 1
        if self._is_decode:
            owner_count, tile_count = sequence_count, sequence_count * -(-self._group // self._tiles.rows)
        else:
            owner_count, tile_count = token_count, token_count * self._group // self._tiles.rows + sequence_count
        split_count, partials = 1, None
        if block_ids is not None:
            split_count = self._count_splits(tile_count * spec.kv_heads, block_ids.shape[0])
            # One split needs none, but an empty table lets the same compiled kernel serve.
            shape = (owner_count if split_count > 1 else 0, spec.query_heads, split_count, self._width + 4)
            partials = output.new_empty(shape, dtype=torch.float32)
        attend[(tile_count, spec.kv_heads, split_count)](
            queries,
            keys,
            values,
            output,
            partials,
            query_starts,
            sequence_lengths,
            block_starts,
            block_ids,
            sequence_count,
            visible_ends,
            0 if visible_ends is None else len(visible_ends),
            self._sinks,
            queries.stride(0),
            keys.stride(-3),
            values.stride(-3),
            *self._scales,
            **self._constants,
        )
        if split_count > 1:
            merge[(owner_count, spec.query_heads)](
                partials,
                output,
                query_starts,
                sequence_count,
                split_count,
                HEAD_SIZE=spec.head_size,
                WIDTH=self._width,
                IS_DECODE=self._is_decode,
                MOST_SPLITS=_MOST_SPLITS,
            )

    def _count_splits(self, program_count: int, block_count: int) -> int:
        """Enough to fill the GPU. Lengths are on the device, but no sequence has more blocks than the batch."""
        assert self._cache_spec is not None
        most_keys = min(block_count * self._cache_spec.block_size, self._spec.window or 2**31)
        wanted = self._target.multiprocessor_count * (_DECODE_PROGRAMS_PER_MULTIPROCESSOR if self._is_decode else 1)
        span = _DECODE_SPAN if self._is_decode else _PREFILL_SPAN
        return max(1, min(wanted // program_count, -(-most_keys // span), _MOST_SPLITS))


def _padded(size: int) -> int:
    return max(_SHORTEST_SIDE, 1 << (size - 1).bit_length())


def _storage(target: Target, dtype: torch.dtype) -> tuple[str, float]:
    """How the kernel widens a cached value, and what the result must then be multiplied by."""
    if dtype == torch.float8_e4m3fn:
        return ("e4m3", 1.0) if target.capability >= 89 else ("e4m3 bits", 256.0)
    return "e5m2" if dtype == torch.float8_e5m2 else "float", 1.0


def _choose_tiles(target: Target, width: int, stored: torch.dtype, decode_group: int | None) -> _Tiles:
    """The largest tiles that suit the registers and fit in shared memory."""
    if target.dtype == torch.float32:
        # Without tensor cores, the operands of a product are in registers too.
        rows = keys = 32 if width <= 128 else 16
    else:
        # The results of a tile take at most 128 registers of each thread.
        rows, keys = 128 if width <= 256 else 64, 64 if width <= 128 else 32
    if decode_group is not None:
        rows = min(rows, _padded(decode_group))

    size = target.dtype.itemsize
    converted = 0 if stored == target.dtype else size
    # The products of sm_90 read their operands from shared memory, and so hold on to one more buffer.
    held = 1 if target.capability >= 90 else 0
    candidates = [(rows, keys), (rows, keys // 2), (rows // 2, keys), (rows // 2, keys // 2), (rows // 4, keys // 2)]
    for rows, keys in candidates:
        # The queries, the weights, the keys and values of each buffer, and a converted copy of those.
        needed = rows * (width + keys) * size + 2 * keys * width * ((2 + held) * stored.itemsize + converted)
        if needed <= target.shared_memory and min(rows, keys) >= _SHORTEST_SIDE:
            return _Tiles(rows, keys, 8 if rows * width >= 128 * 128 else 4, buffers=2)
    return _Tiles(_SHORTEST_SIDE, _SHORTEST_SIDE, 4, buffers=1)
