"""Packs a step's chunks into the flat lists that the model takes."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from octavo.ops.interface import Batch
from octavo.scheduler.step import Chunk


def pack_batch(chunks: Sequence[Chunk], output_rows: Sequence[int], block_size: int, group_count: int = 1) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    # The positions that the tokens would have if all the block tables were one sequence's.
    joined_positions: list[int] = []
    query_starts, lengths, first_rows = [0], [], [0]
    joined = array("i")
    for chunk in chunks:
        span, first_row = range(chunk.start, chunk.start + len(chunk.token_ids)), first_rows[-1]
        token_ids += chunk.token_ids
        positions += span
        joined_positions += range(first_row * block_size + span.start, first_row * block_size + span.stop)
        joined += chunk.block_ids
        query_starts.append(len(token_ids))
        lengths.append(span.stop)
        first_rows.append(len(joined) // group_count)
    # [groups, rows]. Block 0 stands for those that a window has left behind, so that every id is inside the cache.
    tables = np.maximum(np.asarray(joined, np.int32).reshape(-1, group_count).T, 0, order="C")
    token_rows, offsets = np.divmod(np.array(joined_positions, np.int32), block_size)
    slots = (tables.take(token_rows, 1) * block_size + offsets).ravel()
    block_starts = first_rows + [
        group * first_rows[-1] + row for group in range(1, group_count) for row in first_rows[1:]
    ]
    uses = [field for chunk in chunks for field in chunk.state or ()] if chunks and chunks[0].state else ()
    lists = (token_ids, positions, slots, query_starts, lengths, block_starts, tables.ravel(), output_rows, uses)
    return Batch(*[np.asarray(values, np.int32) for values in lists])
