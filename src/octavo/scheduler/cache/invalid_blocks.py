"""Finds what relies on blocks that a failure left wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from octavo.scheduler.cache.block_pool import BlockPool

PoolBlock: TypeAlias = tuple[BlockPool, int]


def trace_invalid_blocks(
    holdings: Mapping[int, Sequence[tuple[int, PoolBlock]]], first_invalid: Mapping[int, int]
) -> tuple[set[PoolBlock], list[int]]:
    """The invalid blocks, those computed from them and so on, and the ids of the sequences that hold any.

    `holdings` has each sequence's blocks, with the row of the last token that each depends on. `first_invalid` has,
    for some sequences, the row from which all are invalid.
    """
    invalid: set[PoolBlock] = set()
    found = dict(first_invalid)
    while True:
        invalid_before = len(invalid)
        for sequence_id, first_row in found.items():
            invalid.update(block for row, block in holdings[sequence_id] if row >= first_row)
        if len(invalid) == invalid_before:
            return invalid, list(found)
        for sequence_id, held in holdings.items():
            if rows := [row for row, block in held if block in invalid]:
                found[sequence_id] = min(rows)
