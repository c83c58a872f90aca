"""The kernels of a matrix product. One source serves every form of weight, alone or as one of many experts."""

import triton
import triton.language as tl
from triton.runtime import JITFunction

from octavo.ops.cuda.triton_weights import load_columns, load_level, load_levels, load_values

# The columns of the table that leads from the first expert's tensors to another's. It counts in 16 bytes, which tells
# the compiler that wide loads stay aligned.
DISPLACED = ("codes", "table", "scales", "outer_scales", "zero_points", "offsets", "outer_offsets", "bias")


@triton.jit(do_not_specialize=["row_count", "row_tiles", "rows_per_input", "steps_per_split"])
def multiply(
    x,  # [row_count / rows_per_input, COLUMNS]
    result,  # [splits, row_count, output_count]
    codes,
    table,
    scales,
    outer_scales,
    zero_points,
    offsets,
    outer_offsets,
    bias,
    displacements,  # [EXPERTS, 8]
    sorted_rows,  # [row_count], by expert
    expert_starts,  # [EXPERTS + 1], into sorted_rows
    row_count,
    row_tiles,
    rows_per_input,
    output_count,
    steps_per_split,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    SCALES_LAST: tl.constexpr,
    SCALES_GROUP: tl.constexpr,  # Each group's size is 0 where the weight has no such level.
    OUTER_SCALES_GROUP: tl.constexpr,
    ZERO_POINTS_GROUP: tl.constexpr,
    OFFSETS_GROUP: tl.constexpr,
    OUTER_OFFSETS_GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,  # 0 for one matrix that takes every row
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    WIDENS: tl.constexpr,
):
    row_tile, output_tile = find_tile_in_band(row_tiles, tl.cdiv(output_count, OUTPUTS))

    if EXPERTS > 0:
        expert, first, end = _find_tile(expert_starts, row_tile, EXPERTS, PADDED_EXPERTS, ROWS)
        if expert >= EXPERTS:
            return
        indices = first + tl.arange(0, ROWS)
        is_row = indices < end
        rows = tl.load(sorted_rows + tl.minimum(indices, end - 1))
        x_rows = x + (rows // rows_per_input).to(tl.int64) * COLUMNS
        own = displacements + expert * 8
        codes = _displace(codes, own)
        if table is not None:
            table = _displace(table, own + 1)
        if scales is not None:
            scales = _displace(scales, own + 2)
        if outer_scales is not None:
            outer_scales = _displace(outer_scales, own + 3)
        if zero_points is not None:
            zero_points = _displace(zero_points, own + 4)
        if offsets is not None:
            offsets = _displace(offsets, own + 5)
        if outer_offsets is not None:
            outer_offsets = _displace(outer_offsets, own + 6)
        if bias is not None:
            bias = _displace(bias, own + 7)
    else:
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < row_count
        x_rows = x + tl.minimum(rows, row_count - 1).to(tl.int64) * COLUMNS

    # A tile's spare rows and outputs repeat the last, so the loop needs no mask for them.
    outputs = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(outputs, output_count - 1).to(tl.int64)
    split = tl.program_id(1)
    first_step = split * steps_per_split
    # Transposed. The weights are the left operand, which alone may stay in registers on sm_90, and whose tile must
    # have 64 rows there, as a decode step's activations do not.
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(first_step, tl.minimum(first_step + steps_per_split, (COLUMNS + DEPTH - 1) // DEPTH)):
        activations = load_columns(x_rows, step * DEPTH, COLUMNS, DEPTH)
        weights = load_values(codes, table, weight_rows, step, KIND, BITS, COLUMNS, DEPTH)
        if KIND == "integer" or not SCALES_LAST:
            # In float32, so that a weight is rounded once, and a tiny scale does not vanish in float16.
            runs = tl.reshape(weights.to(tl.float32), (OUTPUTS, DEPTH // RUN, RUN))
            at_rows, at_columns = weight_rows[:, None], (step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN)[None, :]
            if ZERO_POINTS_GROUP > 0:
                zeros = load_level(zero_points, at_rows, at_columns, COLUMNS, ZERO_POINTS_GROUP)[:, :, None]
                if zero_points.dtype.element_ty.is_int():
                    runs -= zeros + 8388608.0
                else:
                    runs = runs - 8388608.0 - zeros
            elif KIND == "integer":
                runs -= 8388608.0 + ZERO_POINT
            if not SCALES_LAST:
                runs *= load_levels(
                    scales, outer_scales, at_rows, at_columns, COLUMNS, SCALES_GROUP, OUTER_SCALES_GROUP
                )[:, :, None]
            if OFFSETS_GROUP > 0:
                runs += load_levels(
                    offsets, outer_offsets, at_rows, at_columns, COLUMNS, OFFSETS_GROUP, OUTER_OFFSETS_GROUP
                )[:, :, None]
            weights = tl.reshape(runs, (OUTPUTS, DEPTH))
        weights = _round(weights, x.dtype.element_ty)
        if WIDENS:
            weights, activations = weights.to(tl.float32), activations.to(tl.float32)
        sums = tl.dot(weights, tl.trans(activations), sums, input_precision="ieee")

    if SCALES_LAST and SCALES_GROUP > 0:
        sums *= load_levels(scales, outer_scales, weight_rows, 0, COLUMNS, SCALES_GROUP, OUTER_SCALES_GROUP)[:, None]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + weight_rows), 0.0)[:, None]
    result_rows = result + (split.to(tl.int64) * row_count + rows) * output_count
    is_inside = is_row[None, :] & (outputs < output_count)[:, None]
    tl.store(result_rows[None, :] + outputs[:, None], sums.to(result.dtype.element_ty), mask=is_inside)


IS_INTERPRETED = not isinstance(multiply, JITFunction)


@triton.jit
def find_tile_in_band(row_tiles, output_tiles):
    """Programs that run together share 8 tiles of rows and a few of weights, so that both stay in L2."""
    band, in_band = tl.program_id(0) // (8 * output_tiles), tl.program_id(0) % (8 * output_tiles)
    band_height = tl.minimum(row_tiles - band * 8, 8)
    return band * 8 + in_band % band_height, in_band // band_height


@triton.jit
def _round(values, TYPE: tl.constexpr):
    if values.dtype != TYPE:
        values = values.to(tl.float32).to(TYPE)
    return values


@triton.jit
def _displace(pointer, displacement):
    return pointer + tl.load(displacement) * (128 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _find_tile(expert_starts, tile, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's rows fill tiles of their own. -> that tile's expert, its first index, and the expert's end"""
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(expert_starts + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(expert_starts + experts + 1, mask=experts < EXPERTS, other=0)
    tiles = (ends - starts + (ROWS - 1)) // ROWS
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    first = tl.sum(tl.where(experts == expert, starts + (tile - tile_ends + tiles) * ROWS, 0), 0)
    return expert, first, tl.sum(tl.where(experts == expert, ends, 0), 0)


@triton.jit(do_not_specialize=["split_count"])
def add_splits(splits, result, size, split_count, BLOCK: tl.constexpr):
    """In a fixed order, which atomic additions would not keep."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pointers = splits + indices
    sums = tl.zeros((BLOCK,), tl.float32)
    for _ in range(split_count):
        sums += tl.load(pointers, mask=indices < size, other=0.0)
        pointers += size
    tl.store(result + indices, sums.to(result.dtype.element_ty), mask=indices < size)


@triton.jit(do_not_specialize=["row_count", "rows_per_input"])
def order_inputs(
    x,
    result,  # [row_count, column_count]
    input_order,
    displacements,  # [experts], or None
    row_experts,  # [row_count], or None
    row_count,
    rows_per_input,
    input_count,
    column_count,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Once, and not in every tile of the product, whose loads then stay wide."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_inside = (rows < row_count) & (columns < column_count)
    orders = input_order + tl.zeros_like(rows)
    if row_experts is not None:
        orders = _displace(orders, displacements + tl.load(row_experts + tl.minimum(rows, row_count - 1)))
    inputs = tl.load(orders + columns, mask=is_inside, other=-1)
    values = tl.load(x + rows // rows_per_input * input_count + inputs, mask=inputs >= 0, other=0.0)
    tl.store(result + rows * column_count + columns, values, mask=is_inside)
