"""Works through a matrix a few rows at a time, so that no wide copy of the whole ever exists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

_VALUES_AT_ONCE = 1 << 20


def row_slices(outputs: int, inputs: int, values_at_once: int = _VALUES_AT_ONCE) -> Iterator[slice]:
    """Each starts on a multiple of 8, so that rows which share a packed word stay together."""
    step = max(8, values_at_once // inputs // 8 * 8)
    return (slice(row, min(outputs, row + step)) for row in range(0, outputs, step))


def convert_rows(outputs: int, inputs: int, convert: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
    """`convert` makes some tensors for a slice of the rows. This gives each of them for all the rows."""
    results: list[Tensor] = []
    for rows in row_slices(outputs, inputs):
        pieces = convert(rows)
        results = results or [piece.new_empty((outputs, *piece.shape[1:])) for piece in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[rows] = piece
    return results
