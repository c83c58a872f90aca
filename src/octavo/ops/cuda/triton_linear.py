"""Matrix products straight from packed weights: the choice of tiles, and the launches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.ops.cuda import triton_product_kernels as kernels
from octavo.ops.cuda.shapes import require_width
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_rowwise import ceil_divide, power_of_two, row_tile
from octavo.ops.cuda.weight_arguments import ALIGNMENT, WeightArguments, aligned, weight_arguments
from octavo.ops.interface import Projection


class Tile(NamedTuple):
    rows: int
    outputs: int
    # The columns of one step of the loop.
    depth: int
    warps: int
    # With 2, Triton 3.1 fails on a table's look-ups, whose addresses come from another load.
    stages: int
    # How many programs keep one multiprocessor busy. Where there are fewer, the columns are split.
    residents: int


# Each fits the 99 KiB of sm_86 and sm_89. Few rows wait on memory, so they take long steps and many programs.
_TILES = (
    Tile(16, 64, 128, 4, 3, 4),
    Tile(32, 64, 128, 4, 3, 4),
    Tile(64, 128, 64, 4, 3, 2),
    Tile(128, 128, 64, 8, 3, 1),
)
# Without tensor cores, a thread holds whole rows of both operands.
_FLOAT32_TILES = (Tile(16, 64, 32, 4, 3, 4), Tile(64, 64, 32, 8, 3, 2))
# A shorter split would not fill the pipeline, and more of them would write more than they read.
_LEAST_STEPS = 4
_MOST_SPLITS = 8
_SUM_BLOCK = 1024


class _Plan(NamedTuple):
    tile: Tile
    row_tiles: int
    programs: int
    steps_per_split: int
    splits: int


class Routes(NamedTuple):
    """Which expert multiplies each row of a result. Every field is int32."""

    # [rows]
    experts: Tensor
    # The rows of expert e are sorted_rows[starts[e] : starts[e + 1]].
    sorted_rows: Tensor
    starts: Tensor


class TritonProduct:
    """Multiplies by one matrix; or, given routes, each row by one of several that have the same form and shape."""

    def __init__(self, target: Target, projections: Sequence[Projection]) -> None:
        self._target, self._result_dtype = target, target.result_dtype(projections[0])
        self._outputs, self._inputs = projections[0].matrix.shape
        weights = [weight_arguments(target, projection.matrix) for projection in projections]
        self._weight = weights[0]
        # Held because the displacements are only numbers, and keep nothing alive.
        self._tensors = [_tensors(target, *pair) for pair in zip(weights, projections, strict=True)]
        forms = [
            (projection.matrix.shape, weight.constants, [None if part is None else part.dtype for part in own.values()])
            for projection, weight, own in zip(projections, weights, self._tensors, strict=True)
        ]
        for index, form in enumerate(forms):
            if form != forms[0]:
                raise NotImplementedError(f"the experts 0 and {index} are stored in different forms")
        self._arguments = {name: self._tensors[0][name] for name in kernels.DISPLACED} | self._weight.constants
        self._displacements = self._displacements_of(kernels.DISPLACED)
        self._order_displacements = self._displacements_of(["input_order"])

    @cached_property
    def trial_rows(self) -> list[int]:
        return self.rows_of_variants(0, 1)

    def rows_of_variants(self, experts: int, step: int) -> list[int]:
        """The fewest rows, in multiples of `step`, that take each compiled kernel: each tile, split or not."""
        found: dict[tuple[Tile, bool], int] = {}
        last, rows = (choose_tile(self._target.dtype, 2**31), False), step
        while last not in found:
            plan = self._plan(rows, experts)
            found.setdefault((plan.tile, plan.splits > 1), rows)
            rows += step
        return list(found.values())

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        """With routes, each row of `x` may serve several neighbouring rows of the result."""
        require_width(x, self._inputs)
        rows = x.shape[0] if routes is None else routes.experts.shape[0]
        result = x.new_empty(rows, self._outputs, dtype=self._result_dtype)
        if not rows:
            return result
        x = x.contiguous() if self._weight.input_order is None else self._in_stored_order(x.contiguous(), rows, routes)

        experts = 0 if routes is None else len(self._tensors)
        tile, row_tiles, programs, steps_per_split, splits = self._plan(rows, experts)
        sums = result if splits == 1 else x.new_empty(splits, rows, self._outputs, dtype=torch.float32)
        kernels.multiply[programs, splits](
            x,
            sums,
            **self._arguments,
            displacements=None if routes is None else self._displacements,
            sorted_rows=None if routes is None else routes.sorted_rows,
            expert_starts=None if routes is None else routes.starts,
            row_count=rows,
            row_tiles=row_tiles,
            rows_per_input=rows // x.shape[0],
            output_count=self._outputs,
            steps_per_split=steps_per_split,
            EXPERTS=experts,
            PADDED_EXPERTS=power_of_two(max(experts, 32)),
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            DEPTH=tile.depth,
            RUN=min(self._weight.run or tile.depth, tile.depth),
            # The interpreter cannot multiply bfloat16.
            WIDENS=kernels.IS_INTERPRETED and x.dtype == torch.bfloat16,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            size = result.numel()
            kernels.add_splits[(ceil_divide(size, _SUM_BLOCK),)](sums, result, size, splits, _SUM_BLOCK)
        return result

    def _plan(self, rows: int, experts: int) -> _Plan:
        busy_experts = min(max(experts, 1), rows)
        tile = choose_tile(self._target.dtype, ceil_divide(rows, busy_experts))
        # The most that any routing needs: each busy expert may leave its last tile with one row.
        row_tiles = (rows + busy_experts * (tile.rows - 1)) // tile.rows
        programs = row_tiles * ceil_divide(self._outputs, tile.outputs)
        steps = ceil_divide(self._weight.columns, tile.depth)
        wanted = tile.residents * self._target.multiprocessor_count // programs
        steps_per_split = ceil_divide(steps, max(1, min(wanted, steps // _LEAST_STEPS, _MOST_SPLITS)))
        return _Plan(tile, row_tiles, programs, steps_per_split, ceil_divide(steps, steps_per_split))

    def _in_stored_order(self, x: Tensor, rows: int, routes: Routes | None) -> Tensor:
        columns = self._weight.columns
        ordered = x.new_empty(rows, columns)
        grid, height, width = row_tile(rows, columns)
        kernels.order_inputs[grid](
            x,
            ordered,
            self._tensors[0]["input_order"],
            None if routes is None else self._order_displacements,
            None if routes is None else routes.experts,
            rows,
            rows // x.shape[0],
            self._inputs,
            columns,
            height,
            width,
        )
        return ordered

    def _displacements_of(self, names: Sequence[str]) -> Tensor:
        """[matrices, names]: how far each tensor lies from the first matrix's."""
        addresses = torch.tensor(
            [[0 if (part := own[name]) is None else part.data_ptr() for name in names] for own in self._tensors]
        )
        return ((addresses - addresses[0]) // ALIGNMENT).to(self._target.device)


def choose_tile(dtype: torch.dtype, rows: int) -> Tile:
    tiles = _FLOAT32_TILES if dtype == torch.float32 else _TILES
    return next((tile for tile in tiles if rows <= tile.rows), tiles[-1])


def _tensors(target: Target, weight: WeightArguments, projection: Projection) -> dict[str, Tensor | None]:
    bias = None if projection.bias is None else projection.bias.to(target.device, torch.float32, copy=True)
    parts = weight.tensors | {"bias": bias, "input_order": weight.input_order}
    return {name: None if part is None else aligned(part) for name, part in parts.items()}
