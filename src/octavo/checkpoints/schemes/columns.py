"""Maps a part's inputs to the columns that a file stores for them."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from octavo.checkpoints.part import Part, widened
from octavo.weights.codes import UNIT, reorder
from octavo.weights.sharding import Selection, plan_selection


@dataclass(frozen=True)
class Columns:
    """The files keep their inputs in order, whatever group each is in."""

    selection: Selection
    # The inputs to read. The first starts a word of codes.
    window: slice
    # For each stored column, its index in the window. None stores the window as it is.
    sources: Tensor | None

    def arrange(self, codes: Tensor) -> Tensor:
        """The window's unpacked codes -> the stored ones"""
        return codes if self.sources is None else reorder(codes, self.sources)


def plan_columns(part: Part, group_size: int, input_order: Tensor | None = None) -> Columns:
    """`input_order` is the whole matrix's."""
    selection = plan_selection(part.inputs, part.columns, [group_size], input_order)
    if input_order is None:
        assert isinstance(selection.stored, slice)
        return Columns(selection, selection.stored, None)
    assert selection.input_order is not None
    start = widened(part.columns, UNIT).start
    return Columns(selection, slice(start, part.columns.stop), selection.input_order + (part.columns.start - start))
