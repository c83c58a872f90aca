"""Reads one rank's part of a linear layer, with its bias and its place for adapters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.checkpoints.conversion import Conversion
from octavo.checkpoints.part import ALL
from octavo.config.rank import ParallelRank
from octavo.models.adapters import AdaptedLayer, Selection
from octavo.models.shards import cut, length
from octavo.ops.interface import Integers, Ops, Projection, Updates
from octavo.weights.forms import Weight
from octavo.weights.sharding import cut_unit, select_columns


@dataclass(frozen=True)
class ProjectionReader:
    """Where a method takes an `order`, the stored rows or columns are not in Transformers' order, which adapters have.

    It gives Transformers' index of each.
    """

    checkpoint: Checkpoint
    conversion: Conversion
    ops: Ops
    parallel_rank: ParallelRank
    # Whether floats are stored as [inputs, outputs].
    transposes: bool = False
    adapted: AdaptedLayer | None = None

    def unquantized(self) -> ProjectionReader:
        """For a matrix of a few rows whose error would matter. `--quantization` leaves it alone."""
        return replace(self, conversion=replace(self.conversion, asked_scheme=None))

    def rows(
        self, module: str, outputs: int, inputs: int, bias: bool, rows: Selection = ALL, order: Integers | None = None
    ) -> Projection:
        matrix, biases = self.ops.matrix(self._weight(module, outputs, inputs, rows)), self.bias(module, outputs, bias)
        updates = self._updates(module, (outputs, inputs), rows if order is None else order[rows], ALL)
        return Projection(matrix, None if biases is None else biases[rows], updates)

    def columns(
        self, module: str, outputs: int, inputs: int, bias: bool, columns: slice, order: Integers | None = None
    ) -> Projection:
        """The last of a branch. It takes this rank's shard of the inputs, and the ranks' sum has the bias once."""
        if length(columns) == inputs:
            weight = self._weight(module, outputs, inputs, ALL)
        elif self.conversion.asked_scheme:
            # A scale may depend on a whole row, and must not depend on the split.
            weight = select_columns(self._weight(module, outputs, inputs, ALL), columns)
        else:
            weight = self._weight(module, outputs, inputs, ALL, columns)
        biases = self.bias(module, outputs, bias)
        updates = self._updates(module, (outputs, inputs), ALL, columns if order is None else order[columns])
        biases = None if self.parallel_rank.tensor_rank else biases
        return Projection(self.ops.matrix(weight), biases, updates, feeds_residual=True)

    def parts(
        self, modules: Sequence[str], parts: Sequence[tuple[int, slice]], inputs: int, bias: bool
    ) -> list[Projection]:
        """A part is a count of outputs, and this rank's shard of them. Each has a module, or all lie in one."""
        if len(modules) == len(parts):
            pairs = zip(modules, parts, strict=True)
            return [self.rows(module, outputs, inputs, bias, shard) for module, (outputs, shard) in pairs]
        projections, start, total = [], 0, sum(outputs for outputs, _ in parts)
        for outputs, shard in parts:
            rows = slice(start + shard.start, start + shard.stop)
            projections.append(self.rows(modules[0], total, inputs, bias, rows))
            start += outputs
        return projections

    def mlp(
        self, inner: Sequence[str], outer: str, sizes: tuple[int, int, int], bias: bool, shard: slice
    ) -> list[Projection]:
        inputs, width, outputs = sizes
        first = self.parts(list(dict.fromkeys(inner)), [(width, shard)] * len(inner), inputs, bias)
        return [*first, self.columns(outer, outputs, width, bias, shard)]

    def shard_width(self, outer: str, width: int, outputs: int) -> slice:
        """This rank's part of an MLP's width, cut between the groups of the `outer` matrix."""
        if self.parallel_rank.tensor_size == 1:
            return slice(0, width)
        sample = self._weight(outer, outputs, width, slice(0, min(outputs, 8)))
        return cut(width, self.parallel_rank.tensor_size, cut_unit(sample))[self.parallel_rank.tensor_rank]

    def bias(self, module: str, outputs: int, is_present: bool) -> torch.Tensor | None:
        return self.checkpoint.tensor(f"{module}.bias", outputs) if is_present else None

    def _updates(self, module: str, shape: tuple[int, int], rows: Selection, columns: Selection) -> Updates | None:
        return None if self.adapted is None else self.adapted.updates(module, shape, rows, columns)

    def _weight(self, module: str, outputs: int, inputs: int, rows: Selection, columns: slice = ALL) -> Weight:
        span = rows if isinstance(rows, slice) else slice(int(rows.min()), int(rows.max()) + 1)
        stored = self.checkpoint.matrix(module, outputs, inputs, transposed=self.transposes, rows=span, columns=columns)
        if not isinstance(rows, slice) and (np.diff(rows) != 1).any():
            stored = stored.select_rows(torch.from_numpy(rows - span.start))
        return self.conversion.convert(stored)
