"""Head norms, the rotation and the write to the cache, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm
from octavo.ops.reference.attention import saturation_limit

# The bits of the mantissa, for each 8-bit float.
FLOAT8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
# Sixteen for each thread.
_TILE_ELEMENTS = 2048


def as_storage(cache: Tensor) -> Tensor:
    """Kernels take 8-bit floats as integers, because Triton refuses a pointer to e4m3 below sm_89."""
    return cache.view(torch.int8) if cache.dtype in FLOAT8_MANTISSAS else cache


class TritonRope:
    """Splits a layer's `qkv` into heads, and leaves it as it is. Results are [tokens, heads, head size]."""

    def __init__(self, target: Target, spec: AttentionSpec, head_norms: Sequence[Norm] = ()) -> None:
        self._spec = spec
        self._norm_count = len(head_norms)
        norms = [*head_norms, None, None, None][:3]
        self._norm_arguments = [argument for norm in norms for argument in _norm_arguments(target, norm)]

    def rotate(self, qkv: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the keys and the values. Any may be a view of `qkv`."""
        spec = self._spec
        heads = qkv.unflatten(1, (spec.query_heads + 2 * spec.kv_heads, spec.head_size))
        queries, keys, values = heads.split([spec.query_heads, spec.kv_heads, spec.kv_heads], dim=1)
        if angles.shape[1] or self._norm_count:
            keys, has_value_norm = qkv.new_empty(keys.shape), self._norm_count == 3
            values = qkv.new_empty(values.shape) if has_value_norm else values
            queries = self._launch(qkv, angles, None, keys, values if has_value_norm else None, 1.0, 1.0)
        return queries, keys, values

    def rotate_into_cache(
        self, qkv: Tensor, angles: Tensor, slots: Tensor, keys: Tensor, values: Tensor, cache: CacheSpec
    ) -> Tensor:
        """Write the keys and the values, and return the queries. A token whose slot is -1 writes nothing.

        `keys` and `values` are contiguous, [blocks, block size, KV heads, head size], and of `cache.dtype`.
        """
        return self._launch(qkv, angles, slots, keys, values, float(cache.key_scale), float(cache.value_scale))

    def _launch(
        self,
        qkv: Tensor,
        angles: Tensor,
        slots: Tensor | None,
        keys: Tensor,
        values: Tensor | None,
        key_scale: float,
        value_scale: float,
    ) -> Tensor:
        spec, token_count, pairs = self._spec, qkv.shape[0], angles.shape[1] // 2
        queries = qkv.new_empty((token_count, spec.query_heads, spec.head_size))
        if not token_count:
            return queries
        width = 1 << (spec.head_size - 1).bit_length()
        rows = max(1, _TILE_ELEMENTS // width)
        tiles = -(-token_count * spec.query_heads // rows) + -(-token_count * spec.kv_heads // rows)
        _rope[(tiles,)](
            qkv,
            angles if pairs else None,
            slots,
            queries,
            as_storage(keys),
            None if values is None else as_storage(values),
            token_count,
            qkv.stride(0),
            angles.stride(0),
            key_scale,
            value_scale,
            *self._norm_arguments,
            QUERY_HEADS=spec.query_heads,
            KV_HEADS=spec.kv_heads,
            HEAD_SIZE=spec.head_size,
            WIDTH=width,
            PAIRS=pairs,
            PAIR_WIDTH=1 << max(0, pairs - 1).bit_length(),
            ROWS=rows,
            LIMIT=saturation_limit(keys.dtype),
            MANTISSA=FLOAT8_MANTISSAS.get(keys.dtype, 0),
        )
        return queries


def _norm_arguments(target: Target, norm: Norm | None) -> tuple[Any, ...]:
    """A table of the weight and then the bias, the epsilon, and whether the norm centres."""
    if norm is None:
        return None, 0.0, False
    bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    table = torch.stack([part.to(target.device, torch.float32) for part in (norm.weight, bias)])
    return table, float(norm.epsilon), norm.centers


# Nothing that changes from step to step may cause another compile.
@triton.jit(do_not_specialize=["slots", "token_count"])
def _rope(
    qkv,
    angles,
    slots,
    queries,
    keys,
    values,
    token_count,
    qkv_stride,
    angle_stride,
    key_scale,
    value_scale,
    query_norm,
    query_epsilon,
    QUERY_CENTERS: tl.constexpr,
    key_norm,
    key_epsilon,
    KEY_CENTERS: tl.constexpr,
    value_norm,
    value_epsilon,
    VALUE_CENTERS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LIMIT: tl.constexpr,
    MANTISSA: tl.constexpr,
):
    """A row is one head of one token. The first tiles take the queries, and the others the keys and the values."""
    tile = tl.program_id(0)
    query_tiles = (token_count * QUERY_HEADS + ROWS - 1) // ROWS
    if tile < query_tiles:
        rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = (rows // QUERY_HEADS).to(tl.int64)
        sources = qkv + tokens * qkv_stride + rows % QUERY_HEADS * HEAD_SIZE
        _move_heads(
            sources, queries + rows.to(tl.int64) * HEAD_SIZE, tokens < token_count,
            angles, tokens * angle_stride, query_norm, query_epsilon, None,
            QUERY_CENTERS, HEAD_SIZE, WIDTH, PAIRS, PAIR_WIDTH, 0.0, 0,
        )  # fmt: skip
    else:
        rows = (tile - query_tiles) * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = (rows // KV_HEADS).to(tl.int64)
        sources = qkv + tokens * qkv_stride + (QUERY_HEADS + rows % KV_HEADS) * HEAD_SIZE
        is_kept = tokens < token_count
        target_rows = tokens
        if slots is not None:
            target_rows = tl.load(slots + tokens, is_kept, other=-1).to(tl.int64)
            is_kept = target_rows >= 0
        offsets = (target_rows * KV_HEADS + rows % KV_HEADS) * HEAD_SIZE
        _move_heads(
            sources, keys + offsets, is_kept,
            angles, tokens * angle_stride, key_norm, key_epsilon, key_scale,
            KEY_CENTERS, HEAD_SIZE, WIDTH, PAIRS, PAIR_WIDTH, LIMIT, MANTISSA,
        )  # fmt: skip
        if values is not None:
            _move_heads(
                sources + KV_HEADS * HEAD_SIZE, values + offsets, is_kept,
                None, None, value_norm, value_epsilon, value_scale,
                VALUE_CENTERS, HEAD_SIZE, WIDTH, 0, 1, LIMIT, MANTISSA,
            )  # fmt: skip


@triton.jit
def _move_heads(
    sources,
    destinations,
    is_kept,
    angles,
    angle_offsets,
    norm,
    epsilon,
    scale,
    CENTERS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
    MANTISSA: tl.constexpr,
):
    """Normalise and rotate. The two halves and the rest are read apart, so that every access is a vector."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = is_kept & (columns < HEAD_SIZE)
    mean = 0.0
    factor = 1.0
    if norm is not None:
        heads = tl.load(sources + columns, mask, other=0.0).to(tl.float32)
        if CENTERS:
            mean = tl.sum(heads, 1)[:, None] / HEAD_SIZE
            heads = tl.where(mask, heads - mean, 0.0)
        factor = 1.0 / tl.sqrt(tl.sum(heads * heads, 1)[:, None] / HEAD_SIZE + epsilon)
    if PAIRS > 0:
        pairs = tl.arange(0, PAIR_WIDTH)[None, :]
        is_pair = is_kept & (pairs < PAIRS)
        cosine = tl.load(angles + angle_offsets + pairs, is_pair, other=0.0)
        sine = tl.load(angles + angle_offsets + PAIRS + pairs, is_pair, other=0.0)
        first = _load(sources, pairs, is_pair, norm, mean, factor, HEAD_SIZE)
        second = _load(sources, PAIRS + pairs, is_pair, norm, mean, factor, HEAD_SIZE)
        _store(destinations + pairs, first * cosine - second * sine, is_pair, scale, LIMIT, MANTISSA)
        _store(destinations + PAIRS + pairs, second * cosine + first * sine, is_pair, scale, LIMIT, MANTISSA)
    if 2 * PAIRS < HEAD_SIZE:
        is_rest = mask & (columns >= 2 * PAIRS)
        rest = _load(sources, columns, is_rest, norm, mean, factor, HEAD_SIZE)
        _store(destinations + columns, rest, is_rest, scale, LIMIT, MANTISSA)


@triton.jit
def _load(sources, columns, mask, norm, mean, factor, HEAD_SIZE: tl.constexpr):
    x = tl.load(sources + columns, mask, other=0.0).to(tl.float32)
    if norm is not None:
        weight = tl.load(norm + columns, columns < HEAD_SIZE, other=0.0)
        bias = tl.load(norm + HEAD_SIZE + columns, columns < HEAD_SIZE, other=0.0)
        x = (x - mean) * factor * weight + bias
    return x


@triton.jit
def _store(pointers, x, mask, scale, LIMIT: tl.constexpr, MANTISSA: tl.constexpr):
    """With a scale, divide by it and saturate at `LIMIT`. A NaN stays one, which `tl.minimum` does not promise."""
    if scale is not None:
        x = tl.math.div_rn(x, tl.full(x.shape, 1.0, tl.float32) * scale)
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
    if MANTISSA > 0:
        tl.store(pointers, float8_bits(x, MANTISSA), mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def float8_bits(x, MANTISSA: tl.constexpr):
    """Round to the nearest, and ties to even, on any GPU. `x` is within the type's range."""
    BIAS: tl.constexpr = (1 << (6 - MANTISSA)) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    # Rebasing first keeps the sum for a NaN within 31 bits.
    rebased = magnitude - ((127 - BIAS) << 23)
    normal = (rebased + ((1 << (DROPPED - 1)) - 1) + ((rebased >> DROPPED) & 1)) >> DROPPED
    # The last bit of this power of two is worth the smallest subnormal, so the addition does the rounding.
    anchor = tl.full(x.shape, (128 - BIAS + DROPPED) << 23, tl.int32)
    subnormal = (tl.abs(x) + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = tl.where(rebased < (1 << 23), subnormal, tl.minimum(normal, 0x7F))
    return (code | ((bits >> 24) & 0x80)).to(tl.int8)
