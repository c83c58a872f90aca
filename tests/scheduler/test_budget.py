"""Streams beside long prompts, on a clock that moves by a simulated machine's costs."""

import itertools

import pytest

from octavo.sampling_params import RequestOutputKind
from octavo.scheduler.step import ChunkResult
from tests.scheduler.rig import Rig

GAP = 0.2
LONG = [n % 47 for n in range(4000)]


class Machine(Rig):
    """A step costs a fixed time, and each token a time that grows with its position."""

    def __init__(self, fixed=0.02, token=0.001, attention=5e-7, **settings):
        super().__init__(**{"blocks": 2000, "block_size": 16, "seqs": 64, "budget": 512, "gap": GAP, **settings})
        self.durations = []

        def run():
            step, _ = self.executor._in_flight.popleft()
            positions = [c.start + offset for c in step.chunks for offset in range(len(c.token_ids))]
            self.durations.append(fixed + token * len(positions) + attention * sum(positions))
            self.time += self.durations[-1]
            return [ChunkResult([1] if chunk.samples else []) for chunk in step.chunks]

        self.executor._run_oldest = run

    def start_streams(self, count, **params):
        streams = [self.add([48, number], 5000, **params) for number in range(count)]
        self.until_first_token(streams[-1])
        return streams

    def until_first_token(self, sequence):
        """The times of the steps up to then."""
        self.durations.clear()
        while not self.tokens[sequence.sequence_id]:
            self.step()
        return list(self.durations)

    def chunks_of(self, sequence):
        steps = self.executor.steps
        return [len(c.token_ids) for step in steps for c in step.chunks if c.sequence_id == sequence.sequence_id]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("token", [0.0002, 0.001, 0.004])
def test_a_stream_s_gap_stays_near_the_target_at_little_cost_to_the_prompt(depth, token):
    def read_prompt(gap):
        machine = Machine(token=token, depth=depth, gap=gap)
        [stream, *_] = machine.start_streams(4)
        count_before = len(machine.tokens[stream.sequence_id])
        durations = machine.until_first_token(machine.add(LONG, 1))
        assert len(machine.tokens[stream.sequence_id]) - count_before == len(durations)
        return durations

    paced, unpaced = read_prompt(GAP), read_prompt(0)
    assert max(paced) < 1.1 * GAP < max(unpaced) / 3
    assert sum(paced) < 1.35 * sum(unpaced)


def test_a_cache_hit_that_starts_deep_is_not_taken_for_cheap():
    machine = Machine(token=0.0003, attention=1e-6)
    machine.until_first_token(machine.add(LONG, 1))
    machine.start_streams(1)
    machine.until_first_token(machine.add([7] * 600, 1))
    assert max(machine.until_first_token(machine.add(LONG + [3] * 500, 1))) < 1.1 * GAP


@pytest.mark.parametrize(("stream_count", "chunk"), [(1, 17), (40, 41)])
def test_a_prompt_goes_on_where_the_streams_alone_fill_the_gap(stream_count, chunk):
    machine = Machine(fixed=1.0)
    machine.start_streams(stream_count)
    prompt = machine.add(LONG[:400], 1)
    machine.until_first_token(prompt)
    assert set(machine.chunks_of(prompt)[1:-1]) == {chunk}


def test_steps_are_full_where_nobody_waits_for_each_token():
    machine = Machine()
    machine.start_streams(2, output_kind=RequestOutputKind.FINAL_ONLY)
    prompt = machine.add(LONG, 1)
    machine.until_first_token(prompt)
    assert set(machine.chunks_of(prompt)[:-1]) == {510}


@pytest.mark.parametrize("has_stream", [False, True])
@pytest.mark.parametrize("is_next_turn", [False, True])
def test_a_short_prompt_does_not_wait_for_a_long_one(has_stream, is_next_turn):
    machine = Machine(depth=1)
    history = [9] * 3000 if is_next_turn else []
    machine.until_first_token(machine.add([*history, 1], 1))
    if has_stream:
        machine.start_streams(1)
    long = machine.add(LONG, 1)
    machine.step()
    machine.until_first_token(machine.add(history + [8] * 100, 1))
    assert long.missing_count > 2000


def test_short_prompts_cannot_starve_a_long_one():
    machine = Machine(depth=1)
    long = machine.add(LONG, 1)
    for number in itertools.takewhile(lambda _: not long.is_finished, itertools.count()):
        for index in range(8):
            machine.add([49, number % 50, index] + [8] * 100, 1)
        machine.step()
    assert min(machine.chunks_of(long)[:-1]) >= 250


def test_a_twin_that_starts_beside_a_long_prompt_still_adopts_its_blocks():
    machine = Machine(depth=1)
    machine.add(LONG, 1)
    machine.step()
    # The short one halves the first's chunk, and the twin gets what is left.
    machine.add([8] * 21, 1)
    machine.until_first_token(machine.add(LONG, 1))
    assert machine.executor.computed_token_count < len(LONG) + 300
