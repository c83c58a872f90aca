"""The slots of recurrent states, and the snapshots that let a prefix hit start from one.

A sequence has one slot, which each chunk updates in place. A state cannot be taken back to an earlier token, so a
prefix can be reused only where a snapshot was kept. To keep one, the sequence leaves its slot to the prefix cache, and
its next chunk reads that slot and writes a new one. Nothing is copied. Snapshots lie at the borders of blocks:

- at the branch points, where a prompt's chunk is made to end;
- now and then in a long sequence, where a chunk ends anyway;
- near the end of the reply. That is not known beforehand, so each one takes the place of the one before.

Once a conversation's next turn has gone on from one of those at a sequence's end, they are all the first to be evicted.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from octavo.config.cache_layout import CacheLayout
from octavo.scheduler.cache.block_pool import MINOR_SHARE, BlockPool
from octavo.scheduler.cache.branch_points import SHORTEST_KEPT, find_branch_token, list_branch_points
from octavo.scheduler.cache.prefix_index import HashOf
from octavo.scheduler.sequence import Sequence
from octavo.scheduler.step import NO_BLOCK, StateSlots

# The fewest tokens between two snapshots. With the header of a turn, a conversation reads at most 64 again.
SPACING = 48
# The next prompt may lack a reply's last tokens, such as a stop string and what ran ahead of it.
_UNSURE_TOKENS = 16
_SHORTEST_INTERVAL = 512
# Its own, one at the end of its prompt, and two near the end of its reply.
_SLOTS_PER_CONVERSATION = 4


@dataclass(slots=True)
class _State:
    slot: int
    # The slot that the next chunk reads, and the tokens that it has taken in. Accepted drafts lie beside it.
    source: int = NO_BLOCK
    end: int = 0
    snapshot_end: int = 0
    # The snapshots near the end of the reply so far.
    reply_ends: list[int] = field(default_factory=list)
    # The snapshots that chunks in flight read: the chunk's start, the slot, and whether it is a minor one.
    sources: deque[tuple[int, int, bool]] = field(default_factory=deque)


class StateCache:
    def __init__(self, layout: CacheLayout, block_count: int, keeps_snapshots: bool) -> None:
        assert layout.states is not None
        self.pool = BlockPool(layout.count_slots(block_count))
        self._most_running = layout.count_running_states(block_count)
        self._block_size = layout.block_size
        # A long sequence's snapshots then take no more memory than its keys and values.
        self._interval = max(_SHORTEST_INTERVAL, layout.states.tokens_per_slot)
        self._keeps_snapshots = keeps_snapshots
        self._states: dict[int, _State] = {}
        self._in_prompt: dict[int, Sequence] = {}
        # By a waiting sequence's id: the id of the one that it waits for, and the border.
        self._awaited: dict[int, tuple[int, int]] = {}
        # By a snapshot's slot: how many of the draft tokens beside it belong to it.
        self._accepted_counts: dict[int, int] = {}
        # The slots of snapshots in unfinished replies, which nothing else has used.
        self._replaceable: set[int] = set()
        # By the slot of a snapshot at a finished sequence's end: the keys of all those there.
        self._end_keys: dict[int, list[bytes]] = {}
        # Hears of each snapshot that is meant to last: its sequence, its border, and whether it has just been computed.
        self.listener: Callable[[Sequence, int, bool], None] = lambda sequence, border, is_computed: None

    def find_last(self, hash_of: HashOf, start: int, end: int, expected: Container[bytes]) -> int:
        """The last row after `start` and up to `end` that a snapshot stands before, or else `start`."""
        for row in range(end, start, -1):
            block_hash = hash_of(row - 1, self._block_size)
            if self.pool.find(block_hash) is not None or block_hash in expected:
                return row
        return start

    def is_snapshot_coming(self, sequence: Sequence, count_cached: Callable[[], int]) -> bool:
        """Whether a running sequence, no less urgent, is on its way to one that is far better than the cached ones.

        The answer is kept, because hundreds may ask in every step, and `count_cached` reads the whole prefix.
        """
        if awaited := self._awaited.get(sequence.sequence_id):
            if (other := self._in_prompt.get(awaited[0])) and other.computed_count <= awaited[1]:
                return True
            del self._awaited[sequence.sequence_id]
        shared = [
            (other.sequence_id, stop)
            for other in self._in_prompt.values()
            if other.priority <= sequence.priority
            for stop in self._list_stops(other)
            if stop < len(sequence.token_ids) and self._key(sequence, stop) == self._key(other, stop)
        ]
        if shared and (best := max(shared, key=itemgetter(1)))[1] >= count_cached() + SPACING:
            self._awaited[sequence.sequence_id] = best
        return sequence.sequence_id in self._awaited

    def can_start(self, sequence: Sequence, position: int) -> bool:
        snapshot = self._find(sequence, position)
        needed = 1 + (snapshot is not None and not self.pool.is_held(snapshot))
        return len(self._states) < self._most_running and needed <= self.pool.free_count

    def is_lost(self, sequence: Sequence) -> bool:
        """Whether the state has passed a position that must be computed again."""
        return sequence.computed_count < self._states[sequence.sequence_id].end

    def adopt(self, sequence: Sequence) -> None:
        """The sequence starts, or goes on, from the snapshot at its computed count. At position 0 there is none."""
        position = sequence.computed_count
        snapshot = self._find(sequence, position)
        self.pool.share([] if snapshot is None else [snapshot])
        is_minor = snapshot is not None and self._retire_last_turn(sequence, snapshot)
        state = self._states.get(sequence.sequence_id)
        if state is None:
            state = self._states[sequence.sequence_id] = _State(self._take_slot(sequence))
            if self._keeps_snapshots:
                self._in_prompt[sequence.sequence_id] = sequence
        if snapshot is not None:
            state.source, state.end, state.snapshot_end = snapshot, position - self._accepted_counts[snapshot], position
            state.sources.append((position, snapshot, is_minor))
            self._replaceable.discard(snapshot)
            self.listener(sequence, position, False)

    def limit_chunk(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` should stop."""
        if sequence.sequence_id not in self._in_prompt:
            return end
        start, border = sequence.computed_count, end - end % self._block_size
        is_due = border - self._states[sequence.sequence_id].snapshot_end >= self._interval
        if is_due and start < border and end < len(sequence.token_ids):
            end = border
        return min([end, *(stop for stop in self._list_stops(sequence) if stop > start)])

    def advance(self, sequence: Sequence, end: int) -> StateSlots:
        """The slots of a chunk from the sequence's computed count to `end`."""
        state, start = self._states[sequence.sequence_id], sequence.computed_count
        if self._keeps_snapshots and (border := self._find_border(sequence, state)):
            self._pass_border(sequence, state, border)
        slots = StateSlots(state.source, state.slot, start - state.end)
        state.source, state.end = state.slot, end
        if end >= len(sequence.token_ids):
            self._in_prompt.pop(sequence.sequence_id, None)
        return slots

    def free_before(self, sequence: Sequence, position: int) -> None:
        sources = self._states[sequence.sequence_id].sources
        while sources and sources[0][0] < position:
            _, slot, is_minor = sources.popleft()
            self.pool.free([slot], is_minor=is_minor)

    def free(self, sequence: Sequence) -> None:
        self._awaited.pop(sequence.sequence_id, None)
        if sequence.sequence_id not in self._states:
            return
        self.free_before(sequence, sequence.max_length)
        state = self._states.pop(sequence.sequence_id)
        self._in_prompt.pop(sequence.sequence_id, None)
        # A sequence that ends at a border leaves a snapshot for nothing. The steps of a beam search rely on that.
        if self._keeps_snapshots and (border := self._find_border(sequence, state)) >= SPACING:
            self._publish(sequence, state, border)
        self.pool.free([state.slot])
        points = [*list_branch_points(sequence), *state.reply_ends]
        self._refresh(sequence, points)
        for point in points:
            if border := self._find_near(sequence, point):
                self.listener(sequence, border, False)
        if sequence.is_finished:
            first = len(sequence.inputs.prompt_token_ids) - SPACING
            borders = [border for point in points if point > first and (border := self._find_near(sequence, point))]
            keys = [self._key(sequence, border) for border in borders]
            self._end_keys.update((slot, keys) for key in keys if (slot := self.pool.find(key)) is not None)

    def list_held(self, sequence: Sequence) -> Iterator[tuple[int, int]]:
        """Its snapshots' slots, each after the row of the last token that it may depend on."""
        for start, slot, _ in self._states[sequence.sequence_id].sources:
            yield (start - 1) // self._block_size, slot

    def count_accepted(self, slot: int) -> int:
        return self._accepted_counts[slot]

    def publish_snapshot(self, slot: int, key: bytes, accepted_count: int) -> None:
        self.pool.publish(slot, key)
        self._accepted_counts[slot] = accepted_count
        self._replaceable.discard(slot)
        self._end_keys.pop(slot, None)

    def _list_stops(self, sequence: Sequence) -> list[int]:
        """The borders in the rest of its prompt at which the sequence is to leave a snapshot."""
        stops, last = [], self._states[sequence.sequence_id].snapshot_end
        for point in list_branch_points(sequence):
            border = point - point % self._block_size
            if border >= max(sequence.computed_count, last + SPACING):
                stops.append(last := border)
        return stops

    def _find_border(self, sequence: Sequence, state: _State) -> int:
        """The border that the sequence's own slot stands for, with some of its accepted drafts. 0 if there is none."""
        known_count = min(sequence.computed_count, len(sequence.token_ids))
        border = known_count - known_count % self._block_size
        return border if border >= state.end and state.source == state.slot else 0

    def _pass_border(self, sequence: Sequence, state: _State, border: int) -> None:
        distance, ends = border - state.snapshot_end, state.reply_ends
        if len(ends) > 1 and distance >= _UNSURE_TOKENS:
            self._supersede(sequence, ends.pop(0), ends[0])
        if sequence.sequence_id in self._in_prompt:
            is_stop = border in self._list_stops(sequence)
            is_wanted = is_stop or distance >= self._interval
            if is_wanted and self._leave_snapshot(sequence, state, border, is_minor=not is_stop):
                self.listener(sequence, border, True)
            return
        is_due = distance >= SPACING and (sequence.branch_points or border >= SHORTEST_KEPT)
        # Where slots are short, those at the ends of prompts come first: without them, more than a reply is read again.
        has_room = _SLOTS_PER_CONVERSATION * len(self._states) <= self.pool.block_count
        slot = state.slot
        if is_due and self._leave_snapshot(sequence, state, border, is_minor=not (has_room and sequence.branch_points)):
            ends.append(border)
            if state.slot != slot:
                self._replaceable.add(slot)

    def _retire_last_turn(self, sequence: Sequence, snapshot: int) -> bool:
        """If the sequence is the first to go on from another's end, make the snapshots there minor, and say so."""
        position = sequence.computed_count
        if any(position <= point < position + SPACING for point in list_branch_points(sequence)):
            return False
        keys = self._end_keys.get(snapshot, [])
        for key in keys:
            if (slot := self.pool.find(key)) is not None and slot in self._end_keys:
                del self._end_keys[slot]
                self.pool.touch(slot, is_minor=True)
        return bool(keys)

    def _supersede(self, sequence: Sequence, older: int, newer: int) -> None:
        """Give up the older of a reply's snapshots, so that the next one takes its memory."""
        if find_branch_token(sequence, older, newer) or (slot := self._find(sequence, older)) not in self._replaceable:
            return
        if older // self._interval == newer // self._interval:
            self.pool.withdraw([slot])
        else:
            self.pool.touch(slot, is_minor=True)

    def _leave_snapshot(self, sequence: Sequence, state: _State, border: int, *, is_minor: bool) -> bool:
        """False if no slot can be spared. Many minor ones at once must not evict those that are used most."""
        if self._find(sequence, border) is None:
            if self.pool.free_count <= is_minor * self.pool.block_count // MINOR_SHARE:
                return False
            self._publish(sequence, state, border)
            state.sources.append((sequence.computed_count, state.slot, is_minor))
            state.slot = self._take_slot(sequence)
        state.snapshot_end = border
        return True

    def _publish(self, sequence: Sequence, state: _State, border: int) -> None:
        self.publish_snapshot(state.slot, self._key(sequence, border), border - state.end)

    def _take_slot(self, sequence: Sequence) -> int:
        self._refresh(sequence, list_branch_points(sequence))
        return self.pool.allocate(1)[0]

    def _refresh(self, sequence: Sequence, points: list[int]) -> None:
        """Count the snapshots that serve those points as just used, and the earliest as the most valuable.

        A loop of tool calls goes on from its last snapshot, and later comes back to the one before its first reply.
        """
        for point in reversed(points):
            if (slot := self._find(sequence, self._find_near(sequence, point))) is not None:
                self.pool.touch(slot)
                self._replaceable.discard(slot)

    def _find_near(self, sequence: Sequence, point: int) -> int:
        """The border of the snapshot that serves a point, or 0."""
        end = point // self._block_size
        start = max(0, end - -(-SPACING // self._block_size))
        row = self.find_last(sequence.block_hash, start, end, ())
        return row * self._block_size if row > start else 0

    def _find(self, sequence: Sequence, border: int) -> int | None:
        return self.pool.find(self._key(sequence, border)) if border else None

    def _key(self, sequence: Sequence, border: int) -> bytes:
        return sequence.block_hash(border // self._block_size - 1, self._block_size)
