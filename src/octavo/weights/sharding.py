"""Cuts a range of inputs out of a weight, in any form and at any offset, without loss."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.weights.codes import UNIT, pack_codes, reorder, unpack_codes
from octavo.weights.forms import (
    SMALLEST_GROUP,
    CodebookWeight,
    Float8Weight,
    FloatWeight,
    Groups,
    IntegerWeight,
    QuantizedWeight,
    TableWeight,
    Weight,
)
from octavo.weights.rows import convert_rows
from octavo.weights.stored import in_memory

# A run's scale and zero point cost about as much as this many codes.
_RUN_COST = 8


def cut_unit(weight: Weight) -> int:
    """Cuts at multiples of this fall on the boundaries of every level's groups."""
    weight = in_memory(weight)
    if not isinstance(weight, QuantizedWeight):
        return UNIT
    return math.lcm(UNIT, *(level.size for level in weight.all_groups() if level.size < weight.columns))


def select_columns(weight: Weight, columns: slice) -> Weight:
    """The weight of those inputs alone. It may share memory with the whole."""
    columns = explicit_range(columns, weight.shape[1])
    if columns.stop - columns.start == weight.shape[1]:
        return weight
    weight = in_memory(weight)
    if isinstance(weight, FloatWeight):
        return FloatWeight(weight.values[:, columns])
    assert isinstance(weight, QuantizedWeight)
    sizes = [level.size for level in weight.all_groups()]
    selection = plan_selection(weight.inputs, columns, sizes, weight.input_order)
    if isinstance(weight, CodebookWeight) and not isinstance(selection.stored, slice):
        weight = _without_codebook(weight)
    codes, scales = _select_codes(weight, selection.stored), tuple(map(selection.select_groups, weight.scales))
    inputs, order = columns.stop - columns.start, selection.input_order
    if not isinstance(weight, IntegerWeight):
        return replace(weight, codes=codes, inputs=inputs, scales=scales, input_order=order)
    zero = weight.zero_points
    return replace(
        weight,
        codes=codes,
        inputs=inputs,
        scales=scales,
        input_order=order,
        offsets=tuple(map(selection.select_groups, weight.offsets)),
        zero_points=selection.select_groups(zero) if isinstance(zero, Groups) else zero,
    )


def explicit_range(part: slice, total: int) -> slice:
    start, stop = part.start or 0, total if part.stop is None else part.stop
    if part.step not in (None, 1) or not 0 <= start < stop <= total:
        raise ValueError(f"{part} is no range of at least one among {total}")
    return slice(start, stop)


@dataclass(frozen=True)
class Selection:
    """The stored columns that a cut keeps."""

    # A range that starts on a boundary of every level and of the packed units, or a list.
    stored: slice | Tensor
    # The cut weight's.
    input_order: Tensor | None
    # In a list, each run of this many comes from one group of every level.
    run: int = 0

    def select_groups(self, level: Groups) -> Groups:
        stored, (values, size) = self.stored, (level.values, level.size)
        if values.shape[1] == 1:
            return replace(level, size=size if isinstance(stored, slice) else len(stored))
        if isinstance(stored, slice):
            return replace(level, values=values[:, stored.start // size : math.ceil(stored.stop / size)])
        return replace(level, values=values[:, stored[:: self.run] // size], size=self.run)


def plan_selection(inputs: int, columns: slice, group_sizes: Iterable[int], input_order: Tensor | None) -> Selection:
    """For a weight of that many inputs, with levels of those sizes. `columns` has both its ends."""
    stored_count = inputs if input_order is None else len(input_order)
    sizes = [size for size in group_sizes if size < stored_count]
    if columns.stop - columns.start == inputs:
        return Selection(slice(0, stored_count), input_order)
    if input_order is not None:
        return _regroup(input_order, columns, math.gcd(*sizes) or stored_count)
    # A cut inside a group keeps the group's start as padding, which is cheaper than finer groups all along the row.
    padding = columns.start % math.lcm(UNIT, *sizes)
    order = torch.arange(-padding, columns.stop - columns.start, dtype=torch.int32).clamp_(min=-1) if padding else None
    return Selection(slice(columns.start - padding, columns.stop), order)


def _regroup(input_order: Tensor, columns: slice, group_size: int) -> Selection:
    """Packs what is left of each group into padded runs."""
    kept = ((input_order >= columns.start) & (input_order < columns.stop)).nonzero()[:, 0]
    groups, group_count = kept // group_size, math.ceil(len(input_order) / group_size)
    counts = groups.bincount(minlength=group_count)
    run, run_count = _choose_runs(counts, group_size) if group_count > 1 else (max(1, len(kept)), 1)
    padding = -counts % run
    targets = torch.arange(len(kept)) + (padding.cumsum(0) - padding)[groups]
    stored = torch.zeros(run * run_count, dtype=torch.int64)
    order = torch.full((run * run_count,), -1, dtype=torch.int32)
    stored[targets], order[targets] = kept, (input_order[kept] - columns.start).int()
    return Selection(stored, order, run)


def _choose_runs(counts: Tensor, group_size: int) -> tuple[int, int]:
    """The cheapest length of the runs, and their number, for groups that keep those counts of columns.

    Runs shorter than a group get a number that follows from the shapes, and not from the order. A GPU's kernels are
    compiled for each width, and want all of a layer's experts alike.
    """
    kept, groups = int(counts.sum()), len(counts)

    def reserve(run: int) -> int:
        most = (kept + groups * (run - 1)) // run
        # A group wastes half a run on average, with a deviation of under half a run.
        likely = min(most, max(groups, math.ceil(kept / run + groups / 2 + 1.5 * math.sqrt(groups))))
        return likely if int(((counts + run - 1) // run).sum()) <= likely else most

    plans = [(group_size, max(1, int(counts.count_nonzero())))]
    plans += [(run, reserve(run)) for run in (SMALLEST_GROUP, *range(UNIT, group_size, UNIT)) if run < group_size]
    return min(plans, key=lambda plan: (plan[0] + _RUN_COST) * plan[1])


def _without_codebook(weight: CodebookWeight) -> TableWeight:
    """An entry cannot be cut."""
    (codes,) = convert_rows(len(weight.codes), weight.columns, lambda rows: [weight.nibbles(rows)])
    return TableWeight(
        codes=codes, inputs=weight.inputs, scales=weight.scales, input_order=weight.input_order, table=weight.table
    )


def _select_codes(weight: QuantizedWeight, stored: slice | Tensor) -> Tensor:
    codes = weight.codes
    if isinstance(weight, Float8Weight):
        octets = codes.view(torch.uint8)
        return (octets[:, stored] if isinstance(stored, slice) else reorder(octets, stored)).view(codes.dtype)
    bits = weight.bits if isinstance(weight, IntegerWeight) else 4
    if isinstance(stored, slice):
        unit_bytes = codes.shape[1] // math.ceil(weight.columns / UNIT)
        return codes[:, stored.start // UNIT * unit_bytes : math.ceil(stored.stop / UNIT) * unit_bytes]

    def convert(rows: slice) -> list[Tensor]:
        return [pack_codes(reorder(unpack_codes(codes[rows], bits), stored), bits)]

    return convert_rows(len(codes), weight.columns, convert)[0]
