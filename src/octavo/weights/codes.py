"""How codes of 1 to 6 or of 8 bits are packed along a row.

A row is padded to units of 32 codes. Kernels multiply four neighbouring codes at once, so a unit is made of
4-byte words, and one shift and one mask of a word yield four neighbours:

- 8 bits: eight words, in plain order.
- 4 bits: four words. Word w has the codes 8w to 8w + 3 in its low nibbles, and the next four in its high ones.
- 5 and 6 bits: those four words for the low nibbles, then one or two words for the bits above. Each byte of
  these holds a field for each following quartet of codes, lowest bits first.
- 1 to 3 bits: those four words, with each nibble cut down. For 2 and 3 bits, two words come first, whose nibbles
  each hold the low two bits of two words' nibbles. For 1 and 3 bits, a word follows with the top bit of all four.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

UNIT = 32
BIT_WIDTHS = (1, 2, 3, 4, 5, 6, 8)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[rows, count] of uint8, each under 2 ** bits -> [rows, units * 4 * bits] of uint8"""
    if codes.shape[1] % UNIT:
        codes = functional.pad(codes, (0, -codes.shape[1] % UNIT))
    if bits == 8:
        return codes.contiguous()
    quartets = codes.contiguous().view(torch.int32).unflatten(1, (-1, 8))  # [rows, units, 8]
    words = _pack_fields(quartets & 0x0F0F0F0F if bits > 4 else quartets, 4)
    if bits > 4:
        words = torch.cat([words, _pack_fields(quartets >> 4 & 0x0F0F0F0F, bits - 4)], dim=2)
    if bits == 3:
        words = torch.cat([_pack_fields(words & 0x33333333, 2, 4), _pack_fields(words >> 2 & 0x11111111, 1, 4)], dim=2)
    elif bits < 3:
        words = _pack_fields(words, bits, 4)
    return words.flatten(1).contiguous().view(torch.uint8)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`, with the padding."""
    if bits == 8:
        return packed
    words = packed.contiguous().view(torch.int32).unflatten(1, (-1, bits))  # [rows, units, bits]
    if bits == 3:
        words = _unpack_fields(words[..., :2], 2, 4) | _unpack_fields(words[..., 2:], 1, 4) << 2
    elif bits < 3:
        words = _unpack_fields(words, bits, 4)
    quartets = _unpack_fields(words[..., :4], 4)
    if bits > 4:
        quartets |= _unpack_fields(words[..., 4:], bits - 4) << 4
    return quartets.flatten(1).view(torch.uint8)


def reorder(codes: Tensor, columns: Tensor) -> Tensor:
    """Those columns of unpacked codes. A padding column multiplies nothing, so it may hold any code."""
    return torch.from_numpy(codes.numpy().take(columns.numpy(), axis=1, mode="clip"))


def _pack_fields(quartets: Tensor, width: int, span: int = 8) -> Tensor:
    """Neighbouring words share one, as fields of `width` bits in each byte, or in each nibble if `span` is 4."""
    fields = quartets.reshape(*quartets.shape[:2], -1, span // width).unbind(3)
    words = fields[0].clone()
    for index, field in enumerate(fields[1:], 1):
        words |= field << index * width
    return words


def _unpack_fields(words: Tensor, width: int, span: int = 8) -> Tensor:
    mask = (0x01010101 if span == 8 else 0x11111111) * (2**width - 1)
    fields: Tensor = torch.stack([words >> shift & mask for shift in range(0, span, width)], dim=3)
    return fields.flatten(2)
