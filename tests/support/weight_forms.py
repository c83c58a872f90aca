"""Random weights in every form, with values of about 1 / sqrt(inputs), so that products are near 1."""

import torch

from octavo.weights.codebooks import LAYOUTS
from octavo.weights.codes import BIT_WIDTHS, pack_codes
from octavo.weights.forms import CodebookWeight, Float8Weight, FloatWeight, Groups, IntegerWeight, TableWeight
from octavo.weights.quantize import NF4_TABLE

BY_ROW = 100_003
FP4_TABLE = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))


def _groups(shape, size, dtype, low, high):
    return Groups((low + torch.rand(shape[0], -(-shape[1] // size)) * (high - low)).to(dtype), size)


def _scales(shape, size, dtype, typical_code):
    middle = 1 / typical_code / shape[1] ** 0.5
    return _groups(shape, size, dtype, middle / 2, middle * 3 / 2)


def _codes(shape, bits):
    return pack_codes(torch.randint(2**bits, shape, dtype=torch.uint8), bits)


def _integers(bits, size, dtype=torch.float16, zero_points=None, offsets=False, outer_size=None):
    def make(shape, **common):
        def levels(small_type, low, typical_code):
            if outer_size is None:
                return (_scales(shape, size, dtype, typical_code),)
            return _groups(shape, size, small_type, low, 8), _scales(shape, outer_size, dtype, 4 * typical_code)

        return IntegerWeight(
            codes=_codes(shape, bits),
            bits=bits,
            scales=levels(torch.int8, -8, 2**bits / 3),
            zero_points=_groups(shape, size, zero_points, 0, 2**bits) if zero_points else 2 ** (bits - 1),
            offsets=levels(torch.uint8, 0, 2) if offsets else (),
            **common,
        )

    return make


def _table(entries, size):
    def make(shape, **common):
        scales = (_scales(shape, size, torch.float32, 0.5),)
        return TableWeight(codes=_codes(shape, 4), table=torch.tensor(entries), scales=scales, **common)

    return make


def _codebook(layout):
    def make(shape, **common):
        mask = 0x07070707 if layout.entry_size == 4 else 0x77777777 if layout.has_signs else -1
        return CodebookWeight(
            codes=torch.randint(256, (shape[0], -(-shape[1] // 32) * layout.unit_bytes), dtype=torch.uint8),
            codebook=torch.randint(-(2**31), 2**31, (2**layout.index_bits,), dtype=torch.int32) & mask,
            layout=layout,
            table=(torch.randperm(16) - 8) / 8,
            scales=(_scales(shape, 16, torch.float16, 0.5),),
            **common,
        )

    return make


def _float8(size):
    def make(shape, **common):
        finite = torch.randint(0x7F, shape) + 0x80 * torch.randint(2, shape)
        scales = (_scales(shape, size, torch.float32, 100),)
        return Float8Weight(codes=finite.to(torch.uint8).view(torch.float8_e4m3fn), scales=scales, **common)

    return make


_QUANTIZED = {
    **{f"int{bits}": _integers(bits, 32) for bits in BIT_WIDTHS},
    "int4, zero points": _integers(4, 128, zero_points=torch.uint8),
    "int4, groups of 48": _integers(4, 48, torch.bfloat16, zero_points=torch.float16, offsets=True),
    "int4, offsets by row": _integers(4, BY_ROW, offsets=True),
    "int5, two levels": _integers(5, 32, offsets=True, outer_size=256),
    "int6, two levels": _integers(6, 16, outer_size=256),
    "int8, by row": _integers(8, BY_ROW, torch.float32, zero_points=torch.uint8, outer_size=BY_ROW),
    "int8, every level": _integers(8, 16, torch.float32, zero_points=torch.uint8, offsets=True, outer_size=64),
    "nf4": _table(NF4_TABLE, 64),
    "fp4": _table(FP4_TABLE, 16),
    **{f"{layout.index_bits} bits for {layout.entry_size}": _codebook(layout) for layout in LAYOUTS},
    "float8, by row": _float8(BY_ROW),
    "float8, blocks": _float8(128),
}
# These differ from one of FORMS only in where their bits lie.
RARE_FORMS = ("int1", "int2", "8 bits for 8", "10 bits for 8", "8 bits for 4")
FORMS = ("float", *(form for form in _QUANTIZED if form not in RARE_FORMS))


def random_weight(form, outputs, inputs, dtype=torch.float32, columns=None):
    """`dtype` is that of a float weight. `columns` asks for an input order, with padding and repeats."""
    if form == "float":
        return FloatWeight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype))
    order = None if columns is None else torch.randint(-1, inputs, (columns,), dtype=torch.int32)
    return _QUANTIZED[form]((outputs, columns or inputs), inputs=inputs, input_order=order)
