"""What a kernel must know of the GPU that it runs on."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    # The CPU under Triton's interpreter.
    device: torch.device
    # Of activations.
    dtype: torch.dtype
    # Such as 89 for sm_89.
    capability: int
    # The most bytes that one block of threads may use.
    shared_memory: int
    multiprocessor_count: int
