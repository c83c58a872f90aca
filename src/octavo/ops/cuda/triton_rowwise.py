"""Norms and gated activations, each in one pass over memory and in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.shapes import require_alike, require_width
from octavo.ops.cuda.target import Target
from octavo.ops.interface import Activation, ClampedSwiglu, Layer, Norm

# For each of 128 threads, one load of 16 bytes.
_TILE_SIZE = 1024


def triton_norm(target: Target, norm: Norm) -> Layer:
    normalize, width = _normalizer(target, norm), len(norm.weight)

    def normalize_runs(x: Tensor) -> Tensor:
        runs = x if x.shape[1] % width else x.reshape(-1, width)
        return normalize(runs, None, None).view(x.shape)

    return normalize_runs


def triton_add_norm(target: Target, norm: Norm) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    normalize = _normalizer(target, norm)

    def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        require_alike(x, residual)
        total = x.new_empty(x.shape)
        return normalize(x, residual, total), total

    return add_norm


def triton_gated_activation(
    target: Target, activation: Activation | ClampedSwiglu
) -> Callable[[Tensor, Tensor], Tensor]:
    kind: tuple[str, float | None, float | None]
    if isinstance(activation, ClampedSwiglu):
        kind = "clamped", float(activation.alpha), float(activation.limit)
    elif activation in get_args(Activation):
        kind = activation, None, None
    else:
        raise NotImplementedError(f"no Triton kernel has the activation {activation!r}")

    def gated_activation(gate: Tensor, up: Tensor) -> Tensor:
        require_alike(gate, up)
        rows, width = gate.shape
        result = gate.new_empty(rows, width, dtype=target.dtype)
        if rows:
            grid, height, block = row_tile(rows, width)
            _gate[grid](gate, up, result, gate.stride(0), up.stride(0), rows, width, *kind, height, block)
        return result

    return gated_activation


def row_tile(rows: int, width: int) -> tuple[tuple[int, int], int, int]:
    """The grid, and the height and width of a tile, for a kernel that treats each element alone."""
    block = min(power_of_two(width), _TILE_SIZE)
    height = _TILE_SIZE // block
    return (ceil_divide(rows, height), ceil_divide(width, block)), height, block


# Triton has both of these, but wrapped for use in kernels, which costs microseconds a call.
def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _normalizer(target: Target, norm: Norm) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    weight, bias = (
        None if part is None else part.to(target.device, torch.float32, copy=True).contiguous()
        for part in (norm.weight, norm.bias)
    )
    width, epsilon, centers = len(norm.weight), float(norm.epsilon), norm.centers
    block = power_of_two(width)
    height = max(1, _TILE_SIZE // block)
    # A whole row stays in registers: 16 values for each thread, up to a width of 8192.
    warps = min(max(block // 512, 4), 16)

    def normalize(x: Tensor, residual: Tensor | None, total: Tensor | None) -> Tensor:
        rows = x.shape[0]
        require_width(x, width)
        result = x.new_empty(rows, width)
        if rows:
            strides = x.stride(0), 0 if residual is None else residual.stride(0)
            _normalize[(ceil_divide(rows, height),)](
                x, residual, result, total, weight, bias, *strides, rows, epsilon, width, centers, height, block,
                num_warps=warps,
            )  # fmt: skip
        return result

    return normalize


@triton.jit(do_not_specialize=["row_count"])
def _normalize(
    x,
    residual,
    result,
    total,
    weight,
    bias,
    x_stride,
    residual_stride,
    row_count,
    epsilon,
    WIDTH: tl.constexpr,
    CENTERS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_inside = (rows < row_count) & (columns < WIDTH)
    values = tl.load(x + rows * x_stride + columns, mask=is_inside, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + rows * residual_stride + columns, mask=is_inside, other=0.0).to(tl.float32)
        tl.store(total + rows * WIDTH + columns, values.to(total.dtype.element_ty), mask=is_inside)
    if CENTERS:
        values = tl.where(is_inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    values *= tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
    tl.store(result + rows * WIDTH + columns, values.to(result.dtype.element_ty), mask=is_inside)


@triton.jit(do_not_specialize=["row_count"])
def _gate(
    gate,
    up,
    result,
    gate_stride,
    up_stride,
    row_count,
    width,
    ACTIVATION: tl.constexpr,
    alpha,
    limit,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_inside = (rows < row_count) & (columns < width)
    values = tl.load(gate + rows * gate_stride + columns, mask=is_inside, other=0.0).to(tl.float32)
    ups = tl.load(up + rows * up_stride + columns, mask=is_inside, other=0.0).to(tl.float32)
    if ACTIVATION == "clamped":
        # Unlike a minimum or a maximum, these keep NaN.
        values = tl.where(values > limit, limit, values)
        values *= sigmoid(alpha * values) * (tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups)) + 1)
    else:
        values = activate(values, ACTIVATION) * ups
    tl.store(result + rows * width + columns, values.to(result.dtype.element_ty), mask=is_inside)


@triton.jit
def activate(values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        values *= sigmoid(values)
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        values *= sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    elif ACTIVATION == "quick_gelu":
        values *= sigmoid(1.702 * values)
    elif ACTIVATION == "relu":
        # Unlike a maximum, this keeps NaN.
        values = tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "sigmoid":
        values = sigmoid(values)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return values


@triton.jit
def sigmoid(x):
    """Never overflows."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)
