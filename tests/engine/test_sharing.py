import random
from types import SimpleNamespace

import pytest

from octavo.engine.waiting_queue import WaitingQueue
from tests.engine.rig import Rig

executors = pytest.mark.parametrize(("depth", "runs_ahead"), [(1, True), (2, True), (3, False)])


def fill(rig, count, max_tokens=60, **options):
    return [rig.add([1, 2, index], max_tokens, seed=index, call=0, **options) for index in range(count)]


def keep_calls_apart(sequence, running, spare_tokens):
    return all(other.call_turn == sequence.call_turn for other in running)


def run(rig, steps):
    for _ in range(steps):
        rig.step()


@executors
@pytest.mark.parametrize("count", [8, 30])
def test_a_call_that_holds_every_place_gives_one_up(depth, runs_ahead, count):
    rig = Rig(blocks=200, seqs=8, depth=depth, runs_ahead=runs_ahead)
    large = fill(rig, count)
    run(rig, 10)
    small = rig.add([7, 7], 3)
    run(rig, 20)
    assert rig.endings == {small.sequence_id: "length"}
    assert [sequence.preemption_count for sequence in large[:8]] == [0] * 7 + [1]
    assert rig.scheduler.stats().running_count == 8
    rig.finish()


@executors
def test_a_call_that_holds_every_block_gives_up_enough(depth, runs_ahead):
    rig = Rig(blocks=200, seqs=32, depth=depth, runs_ahead=runs_ahead)
    fill(rig, 8, max_tokens=400)
    while rig.scheduler.pool.free_count > 2:
        rig.step()
    small = rig.add(range(3, 50), 20)
    run(rig, 100)
    assert rig.endings == {small.sequence_id: "length"}
    rig.finish()


@executors
def test_a_call_keeps_its_half_against_any_number_of_others(depth, runs_ahead):
    rig = Rig(blocks=200, seqs=8, depth=depth, runs_ahead=runs_ahead)
    large = fill(rig, 8)
    run(rig, 3)
    for index in range(20):
        rig.add([9, index], 60)
    run(rig, 30)
    assert [sequence for sequence in rig.scheduler.running if sequence in large] == large[:4]
    assert rig.scheduler.stats().preemption_count == 4
    rig.finish()


@pytest.mark.parametrize(("seqs", "preemptions"), [(1, 0), (2, 1), (5, 2), (8, 4)])
def test_two_large_calls_settle_at_half_each(seqs, preemptions):
    rig = Rig(blocks=200, seqs=seqs)
    fill(rig, 8)
    run(rig, 3)
    for index in range(8):
        rig.add([9, index], 60, call=1)
    run(rig, 40)
    assert rig.scheduler.stats().preemption_count == preemptions
    rig.finish()


@pytest.mark.parametrize("count", [8, 30])
def test_a_call_gives_nothing_to_a_later_priority(count):
    rig = Rig(blocks=200, seqs=8)
    large = fill(rig, count)
    run(rig, 3)
    small = rig.add([7, 7], 3, priority=1)
    while not small.is_admitted:
        rig.step()
    assert rig.endings and all(sequence.is_admitted for sequence in large)
    rig.finish()
    assert rig.scheduler.stats().preemption_count == 0


@pytest.mark.parametrize("count", [8, 32])
@pytest.mark.parametrize("obstacle", ["blocks", "gate"])
def test_a_newcomer_that_must_run_alone_waits_for_one_answer_and_the_call_then_runs_in_full(obstacle, count):
    rig = Rig(blocks=100, seqs=8, budget=512, gates=[keep_calls_apart] if obstacle == "gate" else [])
    fill(rig, count, max_tokens=30)
    run(rig, 5)
    small = rig.add([7] * (394 if obstacle == "blocks" else 2), 3)
    run(rig, 35)
    assert small.is_finished
    rig.finish()
    assert len(rig.executor.steps) < 5 * 32
    assert rig.scheduler.stats().preemption_count == (7 if obstacle == "blocks" else 0)


def test_the_call_runs_in_full_between_newcomers_that_must_run_alone():
    rig = Rig(blocks=100, seqs=8, depth=1, gates=[keep_calls_apart])
    fill(rig, 32, max_tokens=10)
    for index in range(3):
        rig.add([7, index], 1)
    rig.finish()
    assert [len(step.chunks) for step in rig.executor.steps if step.chunks] == (([8] * 10 + [1]) * 4)[:-1]


@pytest.mark.parametrize("chunk", [0, 8])
def test_a_newcomer_that_was_given_room_keeps_it(chunk):
    rig = Rig(blocks=100, seqs=16, caching=False, chunk=chunk)
    fill(rig, 16, max_tokens=100)
    run(rig, 10)
    small = rig.add([40] * 100, 100)
    run(rig, 130)
    assert (small.is_finished, small.preemption_count) == (True, 0)
    rig.finish()


def test_the_queue_agrees_with_a_sorted_list():
    numbers, queue, waiting = random.Random(0), WaitingQueue(), []
    sequences = [
        SimpleNamespace(sequence_id=index, rank=(numbers.randrange(3), 0, index), call_turn=numbers.randrange(3))
        for index in range(12)
    ]
    for sequence in numbers.choices(sequences, k=3000):
        if sequence in waiting or numbers.random() < 0.5:
            queue.discard(sequence)
            waiting = [other for other in waiting if other is not sequence]
        else:
            queue.add(sequence)
            waiting = sorted([*waiting, sequence], key=lambda other: other.rank)
        assert len(queue) == len(waiting)
        if waiting:
            assert queue.first() is waiting[0]
            assert queue.first_of_next_call() is next((s for s in waiting if s.call_turn != waiting[0].call_turn), None)
