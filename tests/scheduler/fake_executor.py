"""An executor with a real paged cache and a toy model, whose output depends on every cached slot."""

from collections import deque
from concurrent.futures import Future
from itertools import cycle

from octavo.config.cache_layout import FullAttention, SlidingWindow
from octavo.scheduler.encoding_task import EncodingProgress
from octavo.scheduler.step import NO_BLOCK, PLACEHOLDER_TOKEN, ChunkResult, TokenLogprobs

GARBAGE = -7
FULL_ATTENTION = (FullAttention(),)


def count_seen(group):
    """How many earlier positions a token sees in a cache group."""
    return group.window - 1 if isinstance(group, SlidingWindow) else 10**9


class HashModel:
    """A position's state mixes its token with the states of all earlier positions that some cache group keeps."""

    def __init__(self, token_ids, groups=FULL_ATTENTION):
        self.token_ids = token_ids
        self.groups = groups
        self._seen_count = max(map(count_seen, groups))

    def state(self, earlier_states, token_id):
        return hash((token_id, *earlier_states[max(0, len(earlier_states) - self._seen_count) :]))

    def sample(self, new_sequence, states):
        allowed = self.token_ids
        if len(states) - len(new_sequence.prompt_token_ids) < new_sequence.params.min_tokens:
            allowed = [token_id for token_id in allowed if token_id not in new_sequence.end_token_ids]
        seed = new_sequence.seed if new_sequence.params.temperature else 0
        return allowed[hash((seed, states[-1])) // 1024 % len(allowed)]

    def generate(self, new_sequence, max_length):
        """The right answer, with no cache and no scheduler."""
        states, output = [], []
        for token_id in new_sequence.prompt_token_ids:
            states.append(self.state(states, token_id))
        while len(states) < max_length and not (output and output[-1] in new_sequence.end_token_ids):
            output.append(self.sample(new_sequence, states))
            states.append(self.state(states, output[-1]))
        return output


class ScriptedModel(HashModel):
    """Says the same tokens after any prompt."""

    def sample(self, new_sequence, states):
        return self.token_ids[(len(states) - len(new_sequence.prompt_token_ids)) % len(self.token_ids)]


class LazyFuture(Future):
    """Runs its step only when it is asked about, so that steps really are in flight together."""

    def __init__(self, run):
        super().__init__()
        self._run = run

    def done(self):
        if not super().done():
            try:
                self.set_result(self._run())
            except RuntimeError as error:
                self.set_exception(error)
        return True


class FakeExecutor:
    def __init__(self, model, block_count, layout, max_steps_in_flight=2, runs_ahead=True):
        self.model = model
        self.layout = layout
        self.groups = layout.groups
        self._pools = [pool for pool, own in enumerate(layout.pool_groups) for _ in own]
        self.block_count = block_count
        self.block_size = layout.block_size
        self.max_steps_in_flight = max_steps_in_flight
        self.runs_ahead = runs_ahead
        # While this is set, steps stay in flight until `finish_oldest`.
        self.is_held = False
        self.steps = []
        self.admissions = {}
        self.is_closed = False
        # Called with each step before it runs. If it raises a RuntimeError, the step fails.
        self.before_step = lambda step: None
        # For the next chunks that sample: how many tokens each makes, or an error.
        self.outcomes = deque()
        self._in_flight = deque()
        self._held = deque()
        self._watchers = []
        self._slots = {}
        self._writer_of_block = {}
        # By slot: the position and the state of the last token, and then those of the draft tokens.
        self._recurrent = {}
        self._last_token = {}

    def submit(self, step):
        assert len(self._in_flight) < self.max_steps_in_flight
        self.steps.append(step)
        self._in_flight.append((step, [list(chunk.block_ids) for chunk in step.chunks]))
        for chunk in step.chunks:
            assert self.runs_ahead or PLACEHOLDER_TOKEN not in chunk.token_ids
            sizes = self.layout.size_pools(self.block_count)
            assert all(NO_BLOCK <= own < sizes[pool] for own, pool in zip(chunk.block_ids, cycle(self._pools)))
            assert (chunk.state is None) == (self.layout.states is None)
            for column, position in self._written(chunk):
                self._take_over(self._slot(chunk, column, position)[0], chunk, column, position)
        uses = [chunk.state for chunk in step.chunks if chunk.state]
        for use in uses:
            assert 0 <= use.destination < self.layout.count_slots(self.block_count)
            assert all(use.destination not in other[:2] for other in uses if other is not use)
        if not self.is_held:
            return LazyFuture(self._run_oldest)
        self._held.append(future := Future())
        return future

    def finish_oldest(self):
        self._held.popleft().set_result(self._run_oldest())

    def watch(self, on_failure):
        self._watchers.append(on_failure)

    def die(self, message):
        """Leaves the steps in flight hanging."""
        for watcher in self._watchers:
            watcher(message)

    def close(self):
        self.is_closed = True

    @property
    def computed_token_count(self):
        return sum(len(chunk.token_ids) for step in self.steps for chunk in step.chunks)

    def _take_over(self, block_id, chunk, column, position):
        """A block that changes hands is overwritten at once, for any step in flight that reads it."""
        row = position // self.block_size
        if self._writer_of_block.get(block_id) != (chunk.sequence_id, column, row):
            self._writer_of_block[block_id] = (chunk.sequence_id, column, row)
            self._slots.update({(block_id, offset): GARBAGE for offset in range(self.block_size)})

    def _run_oldest(self):
        step, block_tables = self._in_flight.popleft()
        assert block_tables == [list(chunk.block_ids) for chunk in step.chunks]
        if step.encoding is not None:
            return [ChunkResult(encoded=self._encode(step.encoding))]
        for sequence_id in step.released:
            del self.admissions[sequence_id]
        for new_sequence in step.admitted:
            assert new_sequence.sequence_id not in self.admissions
            self.admissions[new_sequence.sequence_id] = new_sequence
        # A state is updated in place, so it is read before the step writes anything.
        slots_before = dict(self._recurrent)
        self._recurrent.update({chunk.state.destination: [] for chunk in step.chunks if chunk.state})
        for chunk in step.chunks:
            self._slots.update({self._slot(chunk, *written): GARBAGE for written in self._written(chunk)})
        self.before_step(step)
        # A chunk may read what a chunk later in the list writes, so go on until nothing changes.
        states = None
        while states != (states := [self._write(chunk, slots_before) for chunk in step.chunks]):
            pass
        return [self._sample(*pair) for pair in zip(step.chunks, states, strict=True)]

    def _encode(self, task):
        """Whole images, all at once."""
        ends = []
        for span in task.spans:
            images = self.admissions[span.sequence_id].images
            ends.append(max([span.end, *(image.end for image in images if image.start < span.end)]))
        return EncodingProgress(1, ends)

    def _slot(self, chunk, column, position):
        block_id = chunk.block_ids[position // self.block_size * len(self.groups) + column]
        assert block_id != NO_BLOCK
        return (self._pools[column], block_id), position % self.block_size

    def _written(self, chunk):
        positions = range(chunk.start, chunk.start + len(chunk.token_ids))
        return [(column, position) for column in range(len(self.groups)) for position in positions]

    def _read(self, chunk, slots_before):
        """The states before the chunk. One is garbage unless every group that keeps it has its own copy of it."""
        states = [None] * chunk.start
        for column, group in enumerate(self.groups):
            for position in range(max(0, chunk.start - count_seen(group)), chunk.start):
                entry = self._slots[self._slot(chunk, column, position)]
                is_right = entry != GARBAGE and entry[0] == column and states[position] in (None, entry[1])
                states[position] = entry[1] if is_right else GARBAGE
        if chunk.state and not chunk.start:
            assert chunk.state.source == NO_BLOCK
        elif chunk.state:
            kept = slots_before[chunk.state.source][chunk.state.accepted_count :]
            if kept[:1] != [(chunk.start - 1, states[-1])]:
                states[-1] = GARBAGE
        return states

    def _write(self, chunk, slots_before):
        assert chunk.sequence_id in self.admissions
        assert PLACEHOLDER_TOKEN not in chunk.token_ids[:-1]
        states = self._read(chunk, slots_before)
        for token_id in chunk.token_ids:
            if token_id == PLACEHOLDER_TOKEN:
                token_id = self._last_token.get(chunk.sequence_id, GARBAGE)
            states.append(self.model.state(states, token_id))
        for column, position in self._written(chunk):
            self._slots[self._slot(chunk, column, position)] = (column, states[position])
        if chunk.state:
            self._recurrent[chunk.state.destination] = [(len(states) - 1, states[-1])]
        return states

    def _sample(self, chunk, states):
        if not chunk.samples:
            return ChunkResult()
        outcome = self.outcomes.popleft() if self.outcomes else 1
        if isinstance(outcome, str):
            return ChunkResult(error=outcome)
        new_sequence, result = self.admissions[chunk.sequence_id], ChunkResult()
        for _ in range(outcome):
            token_id = self._last_token[chunk.sequence_id] = self.model.sample(new_sequence, states)
            result.token_ids.append(token_id)
            states.append(self.model.state(states, token_id))
        # As far as the scheduler has lent slots, the further tokens count as accepted draft tokens.
        result.accepted_count = max(0, min(outcome - 1, chunk.spare_count))
        end = chunk.start + len(chunk.token_ids)
        for position in range(end, end + result.accepted_count):
            if chunk.state:
                self._recurrent[chunk.state.destination].append((position, states[position]))
            for column in range(len(self.groups)):
                block_id, offset = self._slot(chunk, column, position)
                self._take_over(block_id, chunk, column, position)
                self._slots[block_id, offset] = (column, states[position])
        count = new_sequence.params.logprobs
        if count is not None:
            likeliest = list(range(count)), [-0.25 * (rank + 1) for rank in range(count)]
            result.logprobs = [TokenLogprobs(-8.0, 99, *likeliest) for _ in result.token_ids]
        return result
