"""Finds what relies on blocks that a failure left wrong."""

from __future__ import annotations

from collections.abc import Mapping

from octavo.scheduler.sequence import Sequence


def trace_spoilage(
    holders: Mapping[int, Sequence], first_spoiled: Mapping[int, int]
) -> tuple[set[int], list[Sequence]]:
    """The spoiled blocks, those computed from them and so on, and the sequences that hold any.

    `first_spoiled` has, for some sequences' ids, the index of a spoiled block. All after it are spoiled too.
    """
    spoiled: set[int] = set()
    dependents: dict[int, Sequence] = {}
    found = dict(first_spoiled)
    while found:
        spoiled_before = len(spoiled)
        for sequence_id, index in found.items():
            dependents[sequence_id] = holders[sequence_id]
            spoiled.update(holders[sequence_id].block_ids[index:])
        if len(spoiled) == spoiled_before:
            break
        for sequence_id, sequence in holders.items():
            for index, block_id in enumerate(sequence.block_ids):
                if block_id in spoiled:
                    found[sequence_id] = index
                    break
    return spoiled, list(dependents.values())
