"""What a kernel must know of the GPU that it runs on."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from octavo.ops.interface import Projection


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
    # Whether the residual stream is in float32, and with it the results of the products that feed it.
    has_wide_residual: bool = False

    def result_dtype(self, projection: Projection) -> torch.dtype:
        return torch.float32 if self.has_wide_residual and projection.feeds_residual else self.dtype
