"""What MXFP4 and NVFP4 share in every kind of file: the e2m1 codes, and scales of one byte."""

from __future__ import annotations

import torch
from torch import Tensor

E2M1_TABLE = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
MXFP4_GROUP, NVFP4_GROUP = 32, 16


def widen_e8m0(exponents: Tensor) -> Tensor:
    """uint8 -> 2 ** (exponent - 127) in bfloat16. The code for NaN, 255, becomes infinite."""
    return (exponents.short() << 7).clamp_(min=0x40).view(torch.bfloat16)


def narrow_e8m0(values: Tensor) -> Tensor:
    return (values.view(torch.int16) >> 7).to(torch.uint8)


def widen_e4m3(octets: Tensor) -> Tensor:
    """uint8 -> float16. Moved into its fields, a code is too small by 256. The one for NaN becomes 480."""
    return (octets.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16) * 256


def narrow_e4m3(values: Tensor) -> Tensor:
    bits = (values / 256).view(torch.int16)
    return (bits >> 7 & 0x7F | bits >> 8 & 0x80).to(torch.uint8)
