"""How indices into a codebook are packed along a row.

An entry of a codebook stands for four or eight neighbouring codes of 4 bits. It is a word of nibbles as in
`codes.py`, and an entry of four fills the low ones. A unit of 32 codes holds, in this order:

- the low byte of each of its indices;
- perhaps a word of signs. Bit w of each nibble becomes the top bit of that nibble's code in the unit's word w;
- the indices' remaining bits, if they have any, in fields of equal width from the lowest bit on.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.weights.codes import UNIT


@dataclass(frozen=True)
class IndexLayout:
    # The codes in an entry.
    entry_size: int
    index_bits: int
    has_signs: bool

    @property
    def indices(self) -> int:
        """In a unit."""
        return UNIT // self.entry_size

    @property
    def unit_bytes(self) -> int:
        return self.indices * self.index_bits // 8 + 4 * self.has_signs


# Each has a size of its own, by which the kernels know it.
LAYOUTS = (
    IndexLayout(8, 12, False),
    IndexLayout(8, 8, True),
    IndexLayout(8, 10, True),
    IndexLayout(4, 8, True),
    IndexLayout(4, 9, True),
)
# Where the nibble of each of a word's codes starts.
_NIBBLES = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)


def pack_entries(codes: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """[entries, 4 or 8] -> [entries]"""
    words: NDArray[np.uint32] = (codes << _NIBBLES[: codes.shape[1]]).sum(1, dtype=np.uint32)
    return words


_SIGN_WORDS = pack_entries(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"))


def pack_signs(signs: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """A bit for each code, in plain order -> a word for each unit"""
    first, second, third, fourth = _SIGN_WORDS.take(signs.reshape(-1, 4).T)
    words: NDArray[np.uint32] = first | second << 1 | third << 2 | fourth << 3
    return words


def expand_indices(packed: Tensor, layout: IndexLayout, codebook: Tensor) -> Tensor:
    """[rows, units * unit_bytes] -> what `pack_codes` makes of the codes that they stand for"""
    units, count = packed.reshape(len(packed), -1, layout.unit_bytes), layout.indices
    indices = units[..., :count].int()
    if field := layout.index_bits - 8:
        high = units[..., count + 4 * layout.has_signs :].int()
        fields = torch.stack([high >> shift & 2**field - 1 for shift in range(0, 8, field)], dim=3)
        indices |= fields.flatten(2) << 8
    words = codebook[indices]
    if layout.entry_size == 4:
        words = words[..., ::2] | words[..., 1::2] << 4
    octets = words.contiguous().view(torch.uint8)
    if layout.has_signs:
        signs = units[..., count : count + 4]
        octets |= torch.cat([signs << 3 - word & 0x88 for word in range(4)], dim=2)
    return octets.flatten(1)
