"""How codes of 4, 5, 6 or 8 bits are packed along a row.

A row is padded to units of 32 codes. Kernels multiply four neighbouring codes at once, so a unit is made of
4-byte words, and one shift and one mask of a word yield four neighbours:

- 8 bits: eight words, in plain order.
- 4 bits: four words. Word w has the codes 8w to 8w + 3 in its low nibbles, and the next four in its high ones.
- 5 and 6 bits: those four words for the low nibbles, then one or two words for the bits above. Each byte of
  these holds a field for each following quartet of codes, lowest bits first.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

UNIT = 32
BIT_WIDTHS = (4, 5, 6, 8)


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
    return words.flatten(1).contiguous().view(torch.uint8)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`, with the padding."""
    if bits == 8:
        return packed
    words = packed.contiguous().view(torch.int32).unflatten(1, (-1, bits))  # [rows, units, bits]
    quartets = _unpack_fields(words[..., :4], 4)
    if bits > 4:
        quartets |= _unpack_fields(words[..., 4:], bits - 4) << 4
    return quartets.flatten(1).view(torch.uint8)


def reorder(codes: Tensor, columns: Tensor) -> Tensor:
    """Those columns of unpacked codes. A padding column multiplies nothing, so it may hold any code."""
    return torch.from_numpy(codes.numpy().take(columns.numpy(), axis=1, mode="clip"))


def _pack_fields(quartets: Tensor, width: int) -> Tensor:
    fields = quartets.reshape(*quartets.shape[:2], -1, 8 // width).unbind(3)
    words = fields[0].clone()
    for index, field in enumerate(fields[1:], 1):
        words |= field << index * width
    return words


def _unpack_fields(words: Tensor, width: int) -> Tensor:
    mask = 0x01010101 * (2**width - 1)
    fields: Tensor = torch.stack([words >> shift & mask for shift in range(0, 8, width)], dim=3)
    return fields.flatten(2)
