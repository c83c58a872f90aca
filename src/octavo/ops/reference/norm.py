"""RMS and layer norms over the last dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.ops.interface import Norm


def normalizer(norm: Norm, device: torch.device | None = None) -> Callable[[Tensor], Tensor]:
    weight = norm.weight.to(device, torch.float32, copy=True)
    bias = None if norm.bias is None else norm.bias.to(device, torch.float32, copy=True)
    epsilon, centers = norm.epsilon, norm.centers

    def normalize(table: Tensor) -> Tensor:
        x = table.float()
        if centers:
            x = x - x.mean(dim=-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight
        return (x if bias is None else x + bias).to(table.dtype)

    return normalize
