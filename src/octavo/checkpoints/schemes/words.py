"""Codes in plain order: each int32 word holds neighbours, the first in its lowest bits."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from octavo.checkpoints.part import covering, shifted, widened
from octavo.checkpoints.schemes.columns import Columns
from octavo.weights.codes import UNIT, pack_codes
from octavo.weights.rows import convert_rows


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """[rows, words] of int32 -> [rows, words * 32 / bits] of uint8"""
    octets = as_bytes(words)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def unpack_range(words: Tensor, bits: int, codes: slice) -> Tensor:
    """Those codes of each row."""
    first = widened(codes, 32 // bits).start
    return unpack_words(words[:, covering(codes, 32 // bits)], bits)[:, shifted(codes, -first)]


def repack_words(words: Tensor, bits: int) -> Tensor:
    """What `pack_codes` makes of the unpacked words, without unpacking them."""
    if padding := -words.shape[1] % word_count(UNIT, bits):
        words = functional.pad(words, (0, padding))
    words = words.contiguous()
    if bits == 4:
        # Nibbles 01234567 -> 01452367 -> 04152637
        words = _swap_bits(_swap_bits(words, 0x0000FF00, 8), 0x00F000F0, 4)
    return as_bytes(words)


def read_words(words: Tensor, bits: int, columns: Columns) -> Tensor:
    """[outputs, words], with any strides -> the codes of an `IntegerWeight`"""
    words = words[:, covering(columns.window, 32 // bits)]

    def convert(rows: slice) -> list[Tensor]:
        if columns.sources is None:
            return [repack_words(words[rows], bits)]
        return [pack_codes(columns.arrange(unpack_words(words[rows], bits)), bits)]

    return convert_rows(len(words), words.shape[1] * 32 // bits, convert)[0]


def as_bytes(matrix: Tensor) -> Tensor:
    # Through one dimension: `contiguous` may leave a matrix of one column with a stride that `view` refuses.
    return matrix.contiguous().view(-1).view(torch.uint8).view(len(matrix), -1)


def _swap_bits(words: Tensor, mask: int, distance: int) -> Tensor:
    difference = (words >> distance).bitwise_xor_(words).bitwise_and_(mask)
    return (difference << distance).bitwise_xor_(difference).bitwise_xor_(words)
