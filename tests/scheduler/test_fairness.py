import random
from types import SimpleNamespace

import pytest

from octavo import EngineArgs, LLMEngine, SamplingParams
from octavo.scheduler.waiting_queue import WaitingQueue
from tests.scheduler.rig import Rig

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
def test_a_call_that_fills_the_engine_gives_up_a_sequence(depth, runs_ahead, count):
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
@pytest.mark.parametrize(("calls", "count", "max_tokens"), [(1, 8, 400), (3, 4, 200)])
@pytest.mark.slow
def test_calls_that_hold_every_block_give_up_enough(depth, runs_ahead, calls, count, max_tokens):
    rig = Rig(blocks=200, seqs=32, depth=depth, runs_ahead=runs_ahead)
    add_calls(rig, calls, count, max_tokens)
    while rig.pool.free_count > 2:
        rig.step()
    small = rig.add(range(3, 50), 20)
    run(rig, 100)
    assert rig.endings == {small.sequence_id: "length"}
    rig.finish()


@executors
@pytest.mark.slow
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
def test_two_large_calls_end_at_half_each(seqs, preemptions):
    rig = Rig(blocks=200, seqs=seqs)
    fill(rig, 8)
    run(rig, 3)
    for index in range(8):
        rig.add([9, index], 60, call=1)
    run(rig, 40)
    assert rig.scheduler.stats().preemption_count == preemptions
    rig.finish()


def add_calls(rig, calls, count, max_tokens=60, **options):
    for call in range(calls):
        for index in range(count):
            rig.add([1, call, index % 50], max_tokens, seed=index, call=call, **options)


def running_counts(rig):
    return sorted(rig.scheduler._running.counts_by_call.values())


@executors
@pytest.mark.parametrize(("calls", "count"), [(2, 8), (2, 20), (3, 16), (4, 4), (6, 8), (8, 2)])
def test_several_large_calls_give_way_to_a_newcomer(depth, runs_ahead, calls, count):
    rig = Rig(blocks=400, seqs=16, depth=depth, runs_ahead=runs_ahead)
    add_calls(rig, calls, count, max_tokens=40)
    run(rig, 4)
    small = rig.add([7, 7], 3)
    run(rig, 30)
    assert rig.endings == {small.sequence_id: "length"}
    rig.finish()


def test_large_calls_all_run_and_keep_half_between_them():
    rig = Rig(blocks=400, seqs=12, depth=1)
    add_calls(rig, 3, 12)
    run(rig, 20)
    assert running_counts(rig) == [3, 3, 6]
    for index in range(20):
        rig.add([9, index], 60)
    run(rig, 15)
    before = rig.scheduler.stats().preemption_count
    run(rig, 15)
    assert (running_counts(rig), rig.scheduler.stats().preemption_count) == ([1] * 6 + [2] * 3, before)
    rig.finish()


def test_capacity_comes_from_a_call_of_the_newcomers_own_priority_beside_a_more_urgent_one():
    rig = Rig(blocks=400, seqs=12)
    urgent = fill(rig, 8, priority=-1)
    for index in range(8):
        rig.add([9, index], 60, call=1)
    run(rig, 5)
    small = rig.add([7, 7], 3)
    run(rig, 15)
    assert small.is_finished and not any(sequence.preemption_count for sequence in urgent)
    rig.finish()


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_any_mix_of_calls_ends_with_the_same_answers_and_few_preemptions(seed):
    numbers = random.Random(seed)
    depth, runs_ahead = numbers.choice([(1, True), (2, True), (3, False)])
    options = {"blocks": numbers.choice([25, 60, 300]), "seqs": numbers.choice([3, 8, 16]), "caching": seed % 2 == 0}
    rig = Rig(depth=depth, runs_ahead=runs_ahead, **options)
    for call in range(10):
        length, max_tokens, priority = numbers.choice([2, 10, 60]), numbers.choice([2, 30]), numbers.randrange(5) // 4
        for index in range(numbers.choice([1, 1, 4, 12])):
            rig.add([index, *[call] * length], max_tokens, call=call, priority=priority)
        run(rig, numbers.randrange(6))
    rig.finish()
    assert rig.scheduler.stats().preemption_count <= 2 * len(rig.sequences)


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
@pytest.mark.parametrize("obstacle", ["blocks", "condition"])
def test_a_newcomer_that_must_run_alone_waits_for_one_answer_and_the_call_then_runs_in_full(obstacle, count):
    rig = Rig(blocks=100, seqs=8, budget=512, start_conditions=[keep_calls_apart] if obstacle == "condition" else [])
    fill(rig, count, max_tokens=30)
    run(rig, 5)
    small = rig.add([7] * (394 if obstacle == "blocks" else 2), 3)
    run(rig, 35)
    assert small.is_finished
    rig.finish()
    assert len(rig.executor.steps) < 5 * 32
    assert rig.scheduler.stats().preemption_count == (7 if obstacle == "blocks" else 0)


def test_the_call_runs_in_full_between_newcomers_that_must_run_alone():
    rig = Rig(blocks=100, seqs=8, depth=1, start_conditions=[keep_calls_apart])
    fill(rig, 32, max_tokens=10)
    for index in range(3):
        rig.add([7, index], 1)
    rig.finish()
    assert [len(step.chunks) for step in rig.executor.steps if step.chunks] == (([8] * 10 + [1]) * 4)[:-1]


@pytest.mark.parametrize("chunk", [0, 8])
def test_a_newcomer_that_was_admitted_keeps_running(chunk):
    rig = Rig(blocks=100, seqs=16, caching=False, chunk=chunk)
    fill(rig, 16, max_tokens=100)
    run(rig, 10)
    small = rig.add([40] * 100, 100)
    run(rig, 130)
    assert (small.is_finished, small.preemption_count) == (True, 0)
    rig.finish()


def test_two_requests_for_64_answers_let_a_third_by_and_give_the_same_answers(tiny_llama):
    engine = LLMEngine.from_engine_args(EngineArgs(tiny_llama, max_num_seqs=128, num_threads=1))

    def finish(has_newcomer):
        for seed in (0, 100):
            engine.add_request(str(seed), "Hi", SamplingParams(n=64, max_tokens=20, ignore_eos=True, seed=seed))
        outputs = engine.step()
        if has_newcomer:
            engine.add_request("small", "Ho", SamplingParams(max_tokens=2))
        while engine.has_unfinished_requests():
            outputs += [output for output in engine.step() if output.finished]
        return {out.request_id: [list(each.token_ids) for each in out.outputs] for out in outputs if out.finished}

    alone, together = finish(False), finish(True)
    engine.shutdown()
    assert next(iter(together)) == "small"
    assert len(alone) == 2 and alone.items() <= together.items()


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
