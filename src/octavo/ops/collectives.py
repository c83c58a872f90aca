"""What the ranks that share a layer do together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class TensorGroup(Protocol):
    """Every rank makes the same calls in the same order, with as many rows, and every rank gets the result."""

    rank: int
    size: int
    # If the ranks are on one machine's CPU: bytes that they all see, zero at first, and aligned to a cache line.
    shared_memory: NDArray[np.uint8] | None

    def sum(self, table: Tensor) -> Tensor:
        """It may overwrite the table. On CPUs it adds in the order of the ranks, whatever the table's size."""

    def join_columns(self, table: Tensor, widths: Sequence[int]) -> Tensor:
        """The ranks' tables side by side. Rank i's has widths[i] columns."""
