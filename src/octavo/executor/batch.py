"""Packs a step's chunks into the flat lists that the model takes."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from octavo.ops.interface import Batch
from octavo.scheduler.step import Chunk


def pack_batch(chunks: Sequence[Chunk], output_rows: Sequence[int], block_size: int) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts, lengths, block_starts = [0], [], [0]
    block_ids = array("i")
    for chunk in chunks:
        start, blocks = chunk.start, chunk.block_ids
        end = start + len(chunk.token_ids)
        token_ids += chunk.token_ids
        positions += range(start, end)
        while start < end:
            block, offset = divmod(start, block_size)
            count = min(end - start, block_size - offset)
            first_slot = blocks[block] * block_size + offset
            slots += range(first_slot, first_slot + count)
            start += count
        block_ids += blocks
        query_starts.append(len(token_ids))
        lengths.append(end)
        block_starts.append(len(block_ids))
    lists = (token_ids, positions, slots, query_starts, lengths, block_starts, block_ids, output_rows)
    return Batch(*[np.array(values, np.int32) for values in lists])
