"""RMS and layer norms over the last dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.ops.interface import Norm


def normalizer(norm: Norm) -> Callable[[Tensor], Tensor]:
    weight = norm.weight.to(torch.float32, copy=True)
    bias = None if norm.bias is None else norm.bias.to(torch.float32, copy=True)
    epsilon, centers = norm.epsilon, norm.centers

    def normalize(x: Tensor) -> Tensor:
        if centers:
            x = x - x.mean(dim=-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight
        return x if bias is None else x + bias

    return normalize
