"""One call may fill the engine, but while others wait it keeps only half of the running sequences.

Neither rule acts against a more urgent priority.
"""

from __future__ import annotations

from octavo.engine.running_set import RunningSet
from octavo.engine.sequence import Sequence
from octavo.engine.waiting_queue import WaitingQueue


def choose_next(waiting: WaitingQueue, running: RunningSet) -> Sequence:
    """The waiting sequence to start: the first, unless its call has its half."""
    first = waiting.first()
    if running and 2 * running.counts_by_call[first.call_id] >= len(running):
        other = waiting.first_of_next_call()
        if other is not None and other.priority <= first.priority:
            return other
    return first


def choose_yielding(newcomer: Sequence, running: RunningSet) -> Sequence | None:
    """The running sequence to preempt if `newcomer` finds no room: the last of a call with more than its half."""
    counts = running.counts_by_call
    for call_id, count in counts.most_common(1):
        # With a lead of only one, the two calls would change places for ever.
        if 2 * count > len(running) and count > counts[newcomer.call_id] + 1:
            last = next(sequence for sequence in reversed(running) if sequence.call_id == call_id)
            return last if newcomer.priority <= last.priority else None
    return None
