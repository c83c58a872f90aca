"""What the kernels of the layers with a state take from a batch."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.interface import Batch, StateUse

_FIELD_COUNT = tl.constexpr(len(StateUse._fields))


def count_sequences(batch: Batch, tables: Sequence[Tensor], widths: Sequence[int]) -> int:
    """A kernel would read past the end of a list or a table that is too small."""
    count = len(batch.query_starts) - 1
    if len(batch.state_uses) != count * len(StateUse._fields):
        raise ValueError(f"{len(batch.state_uses)} integers are not the state uses of {count} sequences")
    if [table.shape for table in tables] != [(len(tables[0]), width) for width in widths]:
        raise ValueError(f"the layer takes rows of {list(widths)}, and not {[list(table.shape) for table in tables]}")
    return count


@triton.jit
def load_state_use(state_uses, sequence):
    """The fields of a `StateUse`. Padding gets no source, and an empty state no accepted tokens."""
    fields = state_uses + sequence * _FIELD_COUNT
    destination = tl.load(fields + 1).to(tl.int64)
    source = tl.where(destination >= 0, tl.load(fields), -1).to(tl.int64)
    return source, destination, tl.where(source >= 0, tl.load(fields + 2), 0), tl.load(fields + 3)
