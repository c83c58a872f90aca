"""What a step tells the ops about its tokens and sequences."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

# A table of activations or a list of integers, in the back end's own form.
Value: TypeAlias = Any

_EMPTY = np.empty(0, np.int32)


class StateUse(NamedTuple):
    """What one sequence's chunk does with the recurrent states. Each slot holds a state in every layer that has one."""

    # The slot to start from, or -1 to start empty. It is only read, unless it is also the destination.
    source: int
    # The slot that gets the new state. It is no other chunk's source. A padding sequence has -1.
    destination: int
    # How many of the draft tokens that the source has kept were accepted. The state takes them in first.
    accepted_count: int = 0
    # How many of the chunk's last tokens are drafts. They have outputs like any other, but the state is stored as it
    # was before them, and their inputs are kept beside it.
    draft_count: int = 0


class Batch(NamedTuple):
    """One step's tokens, packed end to end. Each field is a list of integers."""

    token_ids: Value
    positions: Value
    # Where each token goes in the cache: block * block size + offset. One cache group's follow another's.
    slots: Value
    # Sequence i owns the tokens from query_starts[i] to query_starts[i + 1].
    query_starts: Value
    # Counting the tokens of this step.
    sequence_lengths: Value
    # With n sequences, the blocks of sequence i in cache group g start at block_starts[g * n + i].
    block_starts: Value
    # Blocks that lie wholly before a window may be anyone's, and must not affect the result.
    block_ids: Value
    # The tokens whose hidden states are wanted.
    output_rows: Value
    # The fields of each sequence's `StateUse`, one sequence after another. Empty if the model has no state.
    state_uses: Value = _EMPTY
    # For each token, the position after the last key that it sees in a layer with `sees_whole_images`. That is the
    # end of its image, which lies within the chunk, or else its own position + 1. Empty if no token sees ahead.
    visible_ends: Value = _EMPTY

    def group_slots(self, group: int, token_count: int) -> Value:
        """One cache group's part of `slots`, in a back end whose lists can be sliced."""
        return self.slots[group * token_count : (group + 1) * token_count]

    def group_block_starts(self, group: int) -> Value:
        """One cache group's part of `block_starts`, with the end of its last sequence."""
        count = len(self.sequence_lengths)
        return self.block_starts[group * count : (group + 1) * count + 1]
