"""The forms that a matrix of [outputs, inputs] takes in memory. Checkpoint formats end here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import torch


@dataclass(frozen=True)
class FloatWeight:
    # [outputs, inputs] of float32, float16 or bfloat16
    values: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def dequantize(self, rows: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        """Those rows, in float32."""
        return self.values[rows].float()


Weight: TypeAlias = FloatWeight
