"""One call may fill the engine, but while others wait it keeps only half of the running sequences.

A sequence that is given way to goes ahead of that call for good. Otherwise it would be the first to be preempted, and
would lose its place in the queue as soon as the call had shrunk. Neither rule acts against a more urgent priority.
"""

from __future__ import annotations

from octavo.engine.room import Room
from octavo.engine.running_set import RunningSet
from octavo.engine.sequence import Sequence
from octavo.engine.waiting_queue import WaitingQueue


def let_pass(waiting: WaitingQueue, running: RunningSet, room: Room, spare_tokens: int) -> None:
    """If the first waiting sequence's call has its half, put the next call before it."""
    first, counts = waiting.first(), running.counts_by_call
    if not running or 2 * counts[first.call_turn] < len(running):
        return
    other = waiting.first_of_next_call()
    if other is None or counts[other.call_turn] >= counts[first.call_turn]:
        return
    # To wait for one that cannot start empties the engine, so the call fills it first.
    if room.admits(other, spare_tokens) or not room.admits(first, spare_tokens):
        _put_ahead(waiting, other, first)


def claim_room(waiting: WaitingQueue, running: RunningSet, room: Room, spare_tokens: int) -> Sequence | None:
    """What to preempt for the first waiting sequence: the last of a call that has more than its half."""
    first, counts = waiting.first(), running.counts_by_call
    for call_turn, count in counts.most_common(1):
        # With a lead of only one, the two calls would change places for ever.
        if 2 * count > len(running) and count > counts[first.call_turn] + 1 and not room.fits(first):
            last = next(sequence for sequence in reversed(running) if sequence.call_turn == call_turn)
            if first.priority <= last.priority and room.passes_gates(first, spare_tokens):
                _put_ahead(waiting, first, last)
                return last
    return None


def _put_ahead(waiting: WaitingQueue, sequence: Sequence, other: Sequence) -> None:
    """Of `other`, and of the rest of its call."""
    turn = min(other.turn, other.call_turn) - 1
    if turn < sequence.turn:
        waiting.discard(sequence)
        sequence.rank = (sequence.priority, turn, sequence.sequence_id)
        waiting.add(sequence)
