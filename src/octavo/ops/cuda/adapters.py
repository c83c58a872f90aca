"""Low-rank updates on a GPU: every row meets every slot in two dense products, and a mask keeps its own.

No shape or address depends on which adapters run, so a graph stays right, and nothing waits for the host. The slots
take their full size at start-up, before the cache gets the rest of the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octavo.lora.adapter import LowRank
from octavo.ops.cuda.graphs import LARGEST_GRAPH
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.upload import upload
from octavo.ops.interface import AdapterRows, Integers, Layer, Projection, Updates
from octavo.ops.reference.adapters import ReferenceUpdates


class GpuAdapterRows(AdapterRows):
    def __init__(self, target: Target, slot_count: int, max_rank: int) -> None:
        self.target = target
        self.max_rank = max_rank
        self.column_count = slot_count * max_rank
        self._slot_of_column = torch.arange(self.column_count, dtype=torch.int32, device=target.device) // max_rank
        # [rows, columns]: whether a column is another adapter's. Graphs read the first, which never moves.
        self._fixed = torch.ones(LARGEST_GRAPH, self.column_count, dtype=torch.bool, device=target.device)
        self._is_foreign: Tensor | None = None

    def assign(self, slots: Integers | None) -> None:
        if slots is None:
            if self._is_foreign is not None:
                self._fixed.fill_(True)
            self._is_foreign = None
            return
        padded = np.pad(slots, (0, max(0, LARGEST_GRAPH - len(slots))), constant_values=-1)
        self._is_foreign = upload(padded, np.int32, self.target.device)[:, None] != self._slot_of_column
        self._fixed.copy_(self._is_foreign[:LARGEST_GRAPH])

    def foreign_columns(self, row_count: int) -> Tensor | None:
        """None for a step that has no adapters, and that no graph can hold."""
        mask = self._fixed if row_count <= LARGEST_GRAPH else self._is_foreign
        return None if mask is None else mask[:row_count]

    def updates(self, outputs: int, inputs: int) -> GpuUpdates:
        return GpuUpdates(self, outputs, inputs)


class GpuUpdates(Updates):
    def __init__(self, rows: GpuAdapterRows, outputs: int, inputs: int) -> None:
        self._rows = rows
        self._down = torch.zeros(rows.column_count, inputs, dtype=rows.target.dtype, device=rows.target.device)
        self._up = self._down.new_zeros(rows.column_count, outputs)

    def load(self, slot: int, update: LowRank | None) -> None:
        start, size = slot * self._rows.max_rank, self._rows.max_rank
        down, up = self._down[start : start + size].zero_(), self._up[start : start + size].zero_()
        if update is not None:
            rank = len(update.down)
            # An infinity in `up` would reach other adapters' rows too, since it meets their zeros. So `down` takes the
            # power of two by which `up` is too large.
            excess = max(0, math.frexp(float(np.abs(update.up).max()) / torch.finfo(up.dtype).max)[1])
            down[:rank] = upload(update.down, np.float32, down.device) * 2.0**excess
            up[:rank] = upload(update.up, np.float32, up.device).T / 2.0**excess

    def add_to(self, product: Tensor, x: Tensor) -> None:
        is_foreign = self._rows.foreign_columns(len(x))
        if is_foreign is not None:
            low = functional.linear(x, self._down).masked_fill_(is_foreign, 0)
            product.addmm_(low.to(product.dtype), self._up.to(product.dtype))


def with_updates(project: Layer, projections: Sequence[Projection]) -> Layer:
    """`project` gives the projections' products side by side."""
    parts, start = [], 0
    for projection in projections:
        columns = slice(start, start + projection.matrix.shape[0])
        start = columns.stop
        if projection.updates is not None:
            assert isinstance(projection.updates, GpuUpdates | ReferenceUpdates)
            parts.append((columns, projection.updates))

    def project_and_update(x: Tensor) -> Tensor:
        product: Tensor = project(x)
        for columns, updates in parts:
            updates.add_to(product[:, columns], x)
        return product

    return project_and_update if parts else project
