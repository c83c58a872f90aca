"""The types of a GGUF tensor, and where the blocks of each keep their codes and scales."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from octavo.checkpoints.gguf.bit_fields import Array, each_byte, octets, split, spread, words
from octavo.checkpoints.gguf.codebook_types import CODEBOOK_TYPES
from octavo.checkpoints.gguf.tensor_types import Float8Type, FloatType, IntegerType, TableType, TensorType
from octavo.weights.fp4 import E2M1_TABLE, widen_e4m3, widen_e8m0

_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed_bytes(blocks: Array) -> Array:
    return words(blocks["codes"]) ^ each_byte(0x80)


def _nibbles(blocks: Array) -> Array:
    return spread(blocks["low"], 4)


def _pairs(blocks: Array) -> Array:
    return spread(blocks["low"], 2)


def _pairs_in_order(blocks: Array) -> Array:
    return split(octets(blocks["low"]), 2, 4)


def _bit_string(blocks: Array) -> Array:
    return words(np.unpackbits(octets(blocks["high"]), bitorder="little"))


def _nibbles_and_bit_string(blocks: Array) -> Array:
    codes: Array = _nibbles(blocks) | _bit_string(blocks) << np.uint64(4)
    return codes


def _low_and_high(low_bits: int, high_bits: int) -> Callable[[Array], Array]:
    return lambda blocks: spread(blocks["low"], low_bits) | spread(blocks["high"], high_bits) << np.uint64(low_bits)


def _trits(blocks: Array) -> Array:
    """A byte is a fraction of 256, and its first digits in base 3 are the codes. Each run is spread by digit."""
    runs = [(octets(blocks[name]), digits) for name, digits in (("first", 5), ("second", 5), ("third", 4))]
    fractions = np.concatenate([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)], axis=1)
    codes: Array = (fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)
    return codes


def _fields(*names: str) -> Callable[[Array], list[Array]]:
    return lambda blocks: [blocks[name] for name in names]


def _six_bit_levels(blocks: Array) -> list[Array]:
    """Three words hold eight scales and eight minimums.

    The first four of each are the low six bits in the bytes of one word. The last four have their low nibbles in
    the third word, and their top two bits above the first four.
    """
    scales, minimums, nibbles = blocks["group_levels"].T

    def widen(first: Array, low: Array) -> Array:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1).view(np.uint8)

    return [widen(scales, nibbles), blocks["scale"], widen(minimums, nibbles >> 4), -blocks["offset"]]


def _q2_k_levels(blocks: Array) -> list[Array]:
    both = octets(blocks["group_levels"])
    return [both & 15, blocks["scale"], both >> 4, -blocks["offset"]]


def _q3_k_levels(blocks: Array) -> list[Array]:
    high = np.stack([blocks["high_scales"] >> shift & 0x03030303 for shift in range(0, 8, 2)], axis=1)
    scales = spread(blocks["low_scales"], 4) | words(high << 4)
    return [scales.view(np.int8) - 32, blocks["scale"]]


def _iq4_xs_levels(blocks: Array) -> list[Array]:
    scales = split(blocks["low_scales"].copy(), 4, 8) | split(blocks["high_scales"].copy(), 2, 8) << 4
    return [scales.view(np.int8) - 32, blocks["scale"]]


def _sign_levels(blocks: Array) -> list[Array]:
    """The codes 0 and 1 stand for minus and plus the scale."""
    scales = torch.from_numpy(blocks["scale"].copy())
    return [(2 * scales).numpy(), (-scales).numpy()]


def _mxfp4_levels(blocks: Array) -> list[torch.Tensor]:
    return [widen_e8m0(torch.from_numpy(blocks["exponent"].copy()))]


def _nvfp4_levels(blocks: Array) -> list[torch.Tensor]:
    """The scales have no sign, and the code for NaN counts as zero."""
    scales = octets(blocks["scales"])
    return [widen_e4m3(torch.from_numpy((scales & 0x7F) * (scales != 0x7F)))]


_SCALE, _OFFSET, _GROUP_LEVELS = ("scale", "<f2"), ("offset", "<f2"), ("group_levels", "<u4", 3)
_LOW, _HIGH = ("low", "V16"), ("high", "V4")
_SCALED, _SHIFTED = _fields("scale"), _fields("scale", "offset")

# By the number that a file has for each.
TYPES: dict[int, TensorType] = {
    0: FloatType("F32", torch.float32),
    1: FloatType("F16", torch.float16),
    30: FloatType("BF16", torch.bfloat16),
    43: Float8Type("F8_E4M3", 1, [("code", "u1")], _fields(), needs_arithmetic=True),
    8: IntegerType("Q8_0", 32, [_SCALE, ("codes", "V32")], _SCALED, 8, 128, _signed_bytes),
    41: IntegerType(
        "Q1_0", 128, [_SCALE, ("high", "V16")],
        _sign_levels, 1, 0, _bit_string, has_offsets=True, needs_arithmetic=True,
    ),
    42: IntegerType("Q2_0", 64, [_SCALE, _LOW], _SCALED, 2, 1, _pairs_in_order),
    2: IntegerType("Q4_0", 32, [_SCALE, _LOW], _SCALED, 4, 8, _nibbles),
    3: IntegerType("Q4_1", 32, [_SCALE, _OFFSET, _LOW], _SHIFTED, 4, 0, _nibbles, has_offsets=True),
    6: IntegerType("Q5_0", 32, [_SCALE, _HIGH, _LOW], _SCALED, 5, 16, _nibbles_and_bit_string),
    7: IntegerType(
        "Q5_1", 32, [_SCALE, _OFFSET, _HIGH, _LOW], _SHIFTED, 5, 0, _nibbles_and_bit_string, has_offsets=True
    ),
    10: IntegerType(
        "Q2_K", 256, [("group_levels", "V16"), ("low", "V32", 2), _SCALE, _OFFSET],
        _q2_k_levels, 2, 0, _pairs, has_offsets=True, narrow="uint4",
    ),
    11: IntegerType(
        "Q3_K", 256, [("high", "V32"), ("low", "V32", 2), ("low_scales", "V8"), ("high_scales", "<u4"), _SCALE],
        _q3_k_levels, 3, 4, _low_and_high(2, 1),
    ),
    12: IntegerType(
        "Q4_K", 256, [_SCALE, _OFFSET, _GROUP_LEVELS, ("low", "V32", 4)],
        _six_bit_levels, 4, 0, _nibbles, has_offsets=True,
    ),
    13: IntegerType(
        "Q5_K", 256, [_SCALE, _OFFSET, _GROUP_LEVELS, ("high", "V32"), ("low", "V32", 4)],
        _six_bit_levels, 5, 0, _low_and_high(4, 1), has_offsets=True,
    ),
    14: IntegerType(
        "Q6_K", 256, [("low", "V64", 2), ("high", "V32", 2), ("group_scales", "i1", 16), _SCALE],
        _fields("group_scales", "scale"), 6, 32, _low_and_high(4, 2),
    ),
    34: IntegerType(
        "TQ1_0", 256, [("first", "V32"), ("second", "V16"), ("third", "V4"), _SCALE],
        _SCALED, 2, 1, _trits, needs_arithmetic=True,
    ),
    35: IntegerType("TQ2_0", 256, [("low", "V32", 2), _SCALE], _SCALED, 2, 1, _pairs),
    **CODEBOOK_TYPES,
    20: TableType("IQ4_NL", 32, [_SCALE, _LOW], _SCALED, _IQ4_TABLE, _nibbles),
    23: TableType(
        "IQ4_XS", 256, [_SCALE, ("high_scales", "<u2"), ("low_scales", "<u4"), ("low", "V16", 8)],
        _iq4_xs_levels, _IQ4_TABLE, _nibbles,
    ),
    39: TableType("MXFP4", 32, [("exponent", "u1"), _LOW], _mxfp4_levels, E2M1_TABLE, _nibbles, narrow="e8m0"),
    40: TableType(
        "NVFP4", 64, [("scales", "V4"), ("low", "V8", 4)],
        _nvfp4_levels, E2M1_TABLE, _nibbles, narrow="e4m3", needs_arithmetic=True,
    ),
}  # fmt: skip

# Known only so that a refusal can name them. They hold activations or indices, or llama.cpp has dropped them.
UNSUPPORTED_TYPES = {
    4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
