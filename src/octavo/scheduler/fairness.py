"""Calls with many sequences may fill the engine, but while others wait they keep only half of it between them.

Capacity goes to the call that runs the fewest sequences, and is taken from the one that runs the most. The sequence
that gets it is ranked ahead of that call for good. Otherwise it would be the first to be preempted, and would fall back
in the queue as soon as the call had shrunk. Neither rule acts against a more urgent priority.
"""

from __future__ import annotations

from collections import Counter

from octavo.scheduler.capacity import Capacity
from octavo.scheduler.running_set import RunningSet
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.waiting_queue import WaitingQueue


def promote_smaller_call(waiting: WaitingQueue, running: RunningSet, capacity: Capacity, spare_tokens: int) -> None:
    """If the first waiting sequence's call and the other large ones have their half, put a smaller call before it."""
    first = waiting.first()
    if first.call_turn not in running.counts_by_call:
        return
    other = waiting.first_of_next_call(running.counts_by_call)
    if other is None or other.priority > first.priority:
        return
    counts = _count_peers(running, first)
    own_count, other_count = counts[first.call_turn], counts[other.call_turn]
    large_count = sum(count for call, count in counts.items() if call == first.call_turn or count > other_count + 1)
    if other_count >= own_count or 2 * large_count < counts.total():
        return
    # To wait for one that cannot start empties the engine, so the call fills it first.
    if capacity.admits(other, spare_tokens) or not capacity.admits(first, spare_tokens):
        _put_ahead(waiting, other, first)


def choose_victim(waiting: WaitingQueue, running: RunningSet, capacity: Capacity, spare_tokens: int) -> Sequence | None:
    """What to preempt for the first waiting sequence, if larger calls have more than half: the last of the largest."""
    first = waiting.first()
    if len(running.counts_by_call) == len(running):
        return None
    counts = _count_peers(running, first)
    # With a lead of only one, two calls would preempt each other for ever.
    large_count = sum(count for count in counts.values() if count > counts[first.call_turn] + 1)
    if 2 * large_count <= counts.total() or capacity.fits(first) or not capacity.meets_conditions(first, spare_tokens):
        return None
    most = max(counts.values())
    last = next(sequence for sequence in reversed(running) if counts[sequence.call_turn] == most)
    _put_ahead(waiting, first, last)
    return last


def _count_peers(running: RunningSet, sequence: Sequence) -> Counter[int]:
    """By call, the running sequences that are no more urgent than this one."""
    return Counter(other.call_turn for other in running if other.priority >= sequence.priority)


def _put_ahead(waiting: WaitingQueue, sequence: Sequence, other: Sequence) -> None:
    """Of `other`, and of the rest of its call."""
    turn = min(other.turn, other.call_turn) - 1
    if turn < sequence.turn:
        waiting.discard(sequence)
        sequence.rank = (sequence.priority, turn, sequence.sequence_id)
        waiting.add(sequence)
