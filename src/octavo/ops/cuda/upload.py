"""Copies small lists to the GPU."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """Queues the copy behind the GPU's work, where a plain one would wait for that work."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
