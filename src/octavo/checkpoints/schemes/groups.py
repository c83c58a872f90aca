"""Scales, zero points and group indices, which the formats store much alike."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.checkpoints.part import Part
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import FLOAT_TYPES, Groups
from octavo.weights.sharding import Selection


@dataclass(frozen=True)
class Grid:
    """Tiles of `rows` by `columns` weights that share a scale. None spans the matrix."""

    rows: int | None
    columns: int | None

    def shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return math.ceil(outputs / (self.rows or outputs)), math.ceil(inputs / (self.columns or inputs))

    def read(self, files: TensorFiles, name: str, part: Part, dtypes: Collection[torch.dtype]) -> Groups:
        """A value for each tile -> a value for each group of each of the part's rows."""
        values, shape = files.read(name, dtypes=dtypes), self.shape(part.outputs, part.inputs)
        # Writers differ in which dimensions of one they keep.
        if list(values.squeeze().shape) != [size for size in shape if size != 1]:
            raise files.wrong_shape(name, values.shape, shape)
        tiles = torch.arange(part.rows.start, part.rows.stop) // (self.rows or part.outputs)
        return Groups(values.reshape(shape)[part.rows if self.rows == 1 else tiles], self.columns or part.inputs)

    def read_scales(self, files: TensorFiles, name: str, part: Part, selection: Selection) -> Groups:
        scales = selection.select_groups(self.read(files, name, part, FLOAT_TYPES))
        check_finite(files, name, scales.values)
        return scales


def read_transposed_scales(files: TensorFiles, name: str, part: Part, size: int, selection: Selection) -> Groups:
    """From [groups, outputs]."""
    stored = files.read(name, (math.ceil(part.inputs / size), part.outputs), FLOAT_TYPES)
    scales = selection.select_groups(Groups(stored.T[part.rows], size))
    values = scales.values.contiguous()
    check_finite(files, name, values)
    return Groups(values, scales.size)


def read_floats(files: TensorFiles, name: str, shape: Sequence[int] | None) -> Tensor:
    values = files.read(name, shape, FLOAT_TYPES)
    check_finite(files, name, values)
    return values


def zero_points(values: Tensor, size: int, selection: Selection) -> Groups | int:
    """`values` is [rows, groups] of uint8."""
    level = selection.select_groups(Groups(values, size))
    values = level.values.contiguous()
    return int(values[0, 0]) if values.min() == values.max() else Groups(values, level.size)


def sort_by_group(files: TensorFiles, name: str, group_of_input: Tensor, size: int) -> Tensor | None:
    """The `input_order` that makes each group a run of `size` columns. None if they are so already."""
    inputs, group_of_input = len(group_of_input), group_of_input.long()
    if torch.equal(group_of_input, torch.arange(inputs) // size):
        return None
    count = math.ceil(inputs / size)
    if group_of_input.min() < 0 or group_of_input.max() >= count or group_of_input.bincount().max() > size:
        raise files.fault(name, f"does not put the inputs into {count} groups of at most {size}")
    groups, sorted_inputs = group_of_input.sort(stable=True)
    columns = groups * size + torch.arange(inputs) - torch.searchsorted(groups, groups)
    order = torch.full((int(columns[-1]) + 1,), -1, dtype=torch.int32)
    order[columns] = sorted_inputs.int()
    return order


def check_finite(files: TensorFiles, name: str, values: Tensor) -> None:
    # Both ends are NaN if any value is.
    if values.numel() and not all(math.isfinite(end) for end in values.aminmax()):
        raise files.damaged(name, "holds a value that is not finite")
