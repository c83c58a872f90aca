"""A product in FP8, for sm_89 and later. Each token's activations are scaled and rounded to e4m3 as it runs."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_product_kernels import find_tile_in_band
from octavo.ops.cuda.triton_rope import float8_bits
from octavo.ops.cuda.triton_rowwise import ceil_divide, power_of_two
from octavo.ops.cuda.triton_weights import load_columns, load_level
from octavo.ops.cuda.weight_arguments import FLOAT8_DEPTH, aligned
from octavo.ops.interface import Projection

_ROWS = 128
_STAGES = 3


class Float8Product:
    # Every count of rows takes the same tile.
    trial_rows = (3,)

    def __init__(self, target: Target, projection: Projection) -> None:
        weight = projection.matrix
        [scales] = weight.scales
        self._outputs, self._inputs = weight.shape
        self._codes, self._scales, self._group = aligned(weight.codes), aligned(scales.values), scales.size
        self._bias = None if projection.bias is None else projection.bias.to(target.device, torch.float32, copy=True)
        self._result_dtype = target.result_dtype(projection)
        # Scales within a row need a second tile of sums, and then the registers hold only the narrow one.
        is_wide = self._group >= self._inputs and target.shared_memory > _STAGES * (_ROWS + 256) * FLOAT8_DEPTH
        self._tile_outputs = 256 if is_wide else 128

    def __call__(self, x: Tensor) -> Tensor:
        rows, columns = x.shape
        codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
        _quantize[(rows,)](x.contiguous(), codes, scales, columns, min(power_of_two(columns), 2048))
        result, row_tiles = x.new_empty(rows, self._outputs, dtype=self._result_dtype), ceil_divide(rows, _ROWS)
        _multiply_float8[(row_tiles * ceil_divide(self._outputs, self._tile_outputs),)](
            codes.view(torch.float8_e4m3fn), scales, self._codes, self._scales, self._bias, result,
            rows, row_tiles, self._outputs, self._inputs, min(self._group, self._inputs),
            _ROWS, self._tile_outputs, FLOAT8_DEPTH, num_warps=8, num_stages=_STAGES,
        )  # fmt: skip
        return result


@triton.jit
def _quantize(x, codes, scales, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * COLUMNS + columns, mask=columns < COLUMNS, other=0.0).to(tl.float32)
        # A NaN counts as an infinity, so that it reaches the whole row through the scale.
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))
    # Plain division is approximate on a GPU.
    scale = tl.math.div_rn(tl.maximum(tl.max(largest, 0), 1e-30), 448.0)
    inverse = tl.math.div_rn(1.0, scale)
    tl.store(scales + row, scale)
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * COLUMNS + columns, mask=columns < COLUMNS, other=0.0).to(tl.float32)
        tl.store(codes + row * COLUMNS + columns, float8_bits(values * inverse, 3), mask=columns < COLUMNS)


@triton.jit(do_not_specialize=["row_count", "row_tiles"])
def _multiply_float8(
    x,
    x_scales,
    codes,
    scales,
    bias,
    result,
    row_count,
    row_tiles,
    output_count,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row_tile, output_tile = find_tile_in_band(row_tiles, tl.cdiv(output_count, OUTPUTS))
    rows, outputs = row_tile * ROWS + tl.arange(0, ROWS), output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    # A tile's spare rows and outputs repeat the last, so the loop needs no mask for them.
    x_rows, weight_rows = (
        tl.minimum(rows, row_count - 1).to(tl.int64),
        tl.minimum(outputs, output_count - 1).to(tl.int64),
    )
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for step in range((COLUMNS + DEPTH - 1) // DEPTH):
        activations = load_columns(x + x_rows * COLUMNS, step * DEPTH, COLUMNS, DEPTH)
        weights = tl.trans(load_columns(codes + weight_rows * COLUMNS, step * DEPTH, COLUMNS, DEPTH))
        if GROUP < COLUMNS:
            sums += (
                tl.dot(activations, weights) * load_level(scales, weight_rows, step * DEPTH, COLUMNS, GROUP)[None, :]
            )
        else:
            sums = tl.dot(activations, weights, sums)
    if GROUP == COLUMNS:
        sums *= load_level(scales, weight_rows, 0, COLUMNS, GROUP)[None, :]
    sums *= tl.load(x_scales + x_rows)[:, None]
    if bias is not None:
        sums += tl.load(bias + weight_rows)[None, :]
    is_inside = (rows < row_count)[:, None] & (outputs < output_count)[None, :]
    tl.store(result + x_rows[:, None] * output_count + outputs[None, :], sums.to(result.dtype.element_ty), is_inside)
