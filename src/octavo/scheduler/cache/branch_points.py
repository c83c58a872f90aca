"""Where other prompts are likely to leave a sequence's. A state or a window is worth keeping only there."""

from __future__ import annotations

from bisect import bisect_left

from octavo.scheduler.sequence import Sequence

# A template may rewrite the last few tokens of a prompt, which open the reply.
_REWRITTEN_TOKENS = 8
# A shorter sequence with no branch point is no conversation, and is cheap to read again.
SHORTEST_KEPT = 128
_ARRIVALS_COMPARED = 16


def list_branch_points(sequence: Sequence) -> list[int]:
    """In rising order, with the end of the prompt."""
    length = len(sequence.inputs.prompt_token_ids)
    if not sequence.branch_points and length < SHORTEST_KEPT:
        return []
    return sorted([*sequence.branch_points, max(0, length - _REWRITTEN_TOKENS)])


def add_branch_point(sequence: Sequence, position: int) -> None:
    if position and position not in sequence.branch_points:
        sequence.branch_points = (*sequence.branch_points, position)


def find_branch_token(sequence: Sequence, start: int, end: int) -> bool:
    """Whether those tokens hold the reply's first branch token, which then becomes a branch point."""
    prompt_length = len(sequence.inputs.prompt_token_ids)
    if max(sequence.branch_points, default=0) < prompt_length:
        for position in range(max(start, prompt_length), end):
            if sequence.token_ids[position] in sequence.branch_token_ids:
                add_branch_point(sequence, position)
                return True
    return False


class Arrivals:
    """Compares a new prompt with the latest ones, so that the first to be read keeps what they share."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._latest: dict[int, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        shared = {other: self._count_shared(sequence, other) for other in self._latest.values()}
        if position := max(shared.values(), default=0):
            for sharer in (sequence, *(other for other, count in shared.items() if count == position)):
                add_branch_point(sharer, position)
        self._latest[sequence.sequence_id] = sequence
        if len(self._latest) > _ARRIVALS_COMPARED:
            del self._latest[next(iter(self._latest))]

    def discard(self, sequence: Sequence) -> None:
        self._latest.pop(sequence.sequence_id, None)

    def _count_shared(self, new: Sequence, other: Sequence) -> int:
        """The tokens of the blocks that `new` could take from `other`."""
        size = self._block_size
        row_count = (min(len(new.inputs.prompt_token_ids), len(other.inputs.prompt_token_ids)) - 1) // size

        def differs(row: int) -> bool:
            return new.block_hash(row, size) != other.block_hash(row, size)

        # Most prompts differ at once, and need not be hashed yet.
        return 0 if not row_count or differs(0) else size * bisect_left(range(row_count), True, key=differs)
