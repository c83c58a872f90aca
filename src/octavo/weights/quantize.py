"""Quantises a float matrix while the model loads. Each value is rounded to the nearest code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from octavo.weights.codes import pack_codes
from octavo.weights.forms import Float8Weight, Groups, IntegerWeight, TableWeight, Weight
from octavo.weights.rows import convert_rows

# The quantiles of a normal distribution, from Dettmers et al., "QLoRA" (2023).
NF4_TABLE = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
INT8_BITS = 8.5
_GROUP = 32
_NF4_GROUP = 64
_FLOAT8_LIMIT = 448
_SMALLEST_HALF = 2**-24


def to_int8(weight: Weight) -> Weight:
    def convert(rows: slice) -> tuple[Tensor, Tensor]:
        groups = _grouped(weight, rows, _GROUP)
        scales = _round_scales(groups.abs().amax(2) / 127)
        codes = _divide(groups, scales).round_().clamp_(-128, 127).add_(128)
        return pack_codes(codes.flatten(1).to(torch.uint8), 8), scales

    codes, scales = convert_rows(*weight.shape, convert)
    return IntegerWeight(codes=codes, bits=8, inputs=weight.shape[1], scales=(_compact(scales),), zero_points=128)


def to_int4(weight: Weight) -> Weight:
    def convert(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        groups = _grouped(weight, rows, _GROUP)
        low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
        scales = _round_scales((high - low) / 15)
        zero_points = _divide(-low[..., None], scales).round_().clamp_(0, 15)
        codes = _divide(groups, scales).round_().add_(zero_points).clamp_(0, 15)
        return pack_codes(codes.flatten(1).to(torch.uint8), 4), scales, zero_points[..., 0].to(torch.uint8)

    codes, scales, zero_points = convert_rows(*weight.shape, convert)
    return IntegerWeight(
        codes=codes,
        bits=4,
        inputs=weight.shape[1],
        scales=(_compact(scales),),
        zero_points=Groups(zero_points, _GROUP),
    )


def to_nf4(weight: Weight) -> Weight:
    """As bitsandbytes does it, but a group never runs on from one row into the next."""
    table, inputs = torch.tensor(NF4_TABLE), weight.shape[1]
    borders = ((table[1:] + table[:-1]) / 2).tolist()

    def convert(rows: slice) -> tuple[Tensor, Tensor]:
        groups = _grouped(weight, rows, _NF4_GROUP)
        scales = groups.abs().amax(2)
        ratios = _divide(groups, scales).flatten(1)[:, :inputs].numpy()
        # Fifteen vector comparisons are many times faster than a binary search for each value.
        codes = (ratios > borders[0]).view("uint8")
        for border in borders[1:]:
            codes += (ratios > border).view("uint8")
        return pack_codes(torch.from_numpy(codes), 4), scales

    codes, scales = convert_rows(*weight.shape, convert)
    return TableWeight(codes=codes, table=table, inputs=inputs, scales=(Groups(scales, _NF4_GROUP),))


def to_float8(weight: Weight) -> Weight:
    inputs = weight.shape[1]

    def convert(rows: slice) -> tuple[Tensor, Tensor]:
        groups = _grouped(weight, rows, inputs)
        scales = groups.abs().amax(2) / _FLOAT8_LIMIT
        codes = _divide(groups, scales).clamp_(-_FLOAT8_LIMIT, _FLOAT8_LIMIT)
        return codes.flatten(1).to(torch.float8_e4m3fn), scales

    codes, scales = convert_rows(*weight.shape, convert)
    return Float8Weight(codes=codes, inputs=inputs, scales=(Groups(scales, inputs),))


@dataclass(frozen=True)
class Quantizer:
    layers: Callable[[Weight], Weight]
    # Bits a weight, scales included.
    layer_bits: float
    # The embedding and the output layer lose too much at 4 bits. They become int8, or stay as they are.
    has_int8_vocabulary: bool = True


QUANTIZERS = {
    "bitsandbytes": Quantizer(to_nf4, 4.5, has_int8_vocabulary=False),
    "fp8": Quantizer(to_float8, 8),
    "int8": Quantizer(to_int8, INT8_BITS),
    "int4": Quantizer(to_int4, 4.75),
}


def _grouped(weight: Weight, rows: slice, size: int) -> Tensor:
    """[rows, groups, size], padded with zeros."""
    values = weight.dequantize(rows)
    if values.shape[1] % size:
        values = functional.pad(values, (0, -values.shape[1] % size))
    return values.reshape(len(values), -1, size)


def _round_scales(scales: Tensor) -> Tensor:
    """Up to a float16, so that the largest value of a group still has a code. Those beyond its range are kept."""
    nearest = scales.half()
    rounded = torch.where(nearest < scales, (nearest.view(torch.int16) + 1).view(torch.float16), nearest)
    return torch.where((scales < _SMALLEST_HALF) | (scales > 65504), scales, rounded)


def _compact(scales: Tensor) -> Groups:
    halves = scales.half()
    return Groups(halves if torch.equal(halves.float(), scales) else scales, _GROUP)


def _divide(groups: Tensor, scales: Tensor) -> Tensor:
    return groups / scales.float().clamp(min=1e-30)[..., None]
