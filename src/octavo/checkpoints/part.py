"""The part of a matrix that a reader is asked for."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.weights.sharding import explicit_range

ALL = slice(None)


@dataclass(frozen=True)
class Part:
    # Of the whole matrix.
    outputs: int
    inputs: int
    # Each slice has an explicit start and stop.
    rows: slice
    columns: slice

    @classmethod
    def of(cls, outputs: int, inputs: int, rows: slice = ALL, columns: slice = ALL) -> Part:
        return cls(outputs, inputs, explicit_range(rows, outputs), explicit_range(columns, inputs))

    @property
    def height(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)


def shifted(part: slice, distance: int) -> slice:
    return slice(part.start + distance, part.stop + distance)


def covering(part: slice, size: int) -> slice:
    """The numbers of the runs of `size` that the range touches."""
    return slice(part.start // size, -(-part.stop // size))


def widened(part: slice, size: int) -> slice:
    """The range, extended to multiples of `size`."""
    runs = covering(part, size)
    return slice(runs.start * size, runs.stop * size)
