"""Finds what relies on blocks that a failure left wrong."""

from __future__ import annotations

from collections.abc import Mapping

from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK


def trace_invalid_blocks(
    holders: Mapping[int, Sequence], first_invalid: Mapping[int, int]
) -> tuple[set[int], list[Sequence]]:
    """The invalid blocks, those computed from them and so on, and the sequences that hold any.

    `first_invalid` has, for some sequences' ids, an index into the block table. All blocks from there on are invalid.
    """
    invalid: set[int] = set()
    dependents: dict[int, Sequence] = {}
    found = dict(first_invalid)
    while found:
        invalid_before = len(invalid)
        for sequence_id, index in found.items():
            dependents[sequence_id] = holders[sequence_id]
            invalid.update(holders[sequence_id].block_ids[index:])
        invalid.discard(NO_BLOCK)
        if len(invalid) == invalid_before:
            break
        for sequence_id, sequence in holders.items():
            for index, block_id in enumerate(sequence.block_ids):
                if block_id in invalid:
                    found[sequence_id] = index
                    break
    return invalid, list(dependents.values())
