import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.errors import EngineDeadError, InvalidRequestError
from octavo.scheduler.step import PLACEHOLDER_TOKEN
from tests.scheduler.rig import Rig


@pytest.fixture(autouse=True)
def quiet_log(caplog):
    caplog.set_level("CRITICAL", "octavo")


# Few stems and few tokens, so that prompts and outputs often share blocks.
prompts = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(1, 10),
    st.lists(st.integers(0, 2), max_size=3),
)
calls = st.sampled_from([0, 0, 0, 1, None])
additions = st.tuples(
    st.just("add"), prompts, st.integers(1, 9), st.sets(st.just(2)), st.integers(0, 1), st.integers(0, 2), calls
)
steps = st.tuples(st.just("step"), st.integers(1, 3))
calm_events = [additions, steps, st.tuples(st.just("abort"), st.integers(0, 5))]
rough_events = [
    st.tuples(st.just("fail")),
    st.tuples(st.just("reset")),
    st.tuples(st.just("outcomes"), st.lists(st.sampled_from([0, 1, 2, 3, "NaN"]), min_size=1, max_size=4)),
]


@pytest.mark.parametrize(("depth", "runs_ahead"), [(1, True), (2, True), (3, False)])
@pytest.mark.parametrize("is_rough", [False, True])
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(data=st.data())
@pytest.mark.slow
def test_every_request_ends_with_its_own_answer_and_no_block_leaks(depth, runs_ahead, is_rough, data):
    block_size = data.draw(st.integers(1, 4))
    blocks = -(-21 // block_size) + data.draw(st.integers(0, 4))
    seqs, budget = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 24))
    caching, chunk = data.draw(st.integers(0, 5)) < 5, data.draw(st.sampled_from([0, 0, 2, 5]))
    gap = data.draw(st.sampled_from([0, 0.2]))
    rig = Rig(
        blocks, block_size, seqs, budget, depth, caching, vocabulary=3, chunk=chunk, runs_ahead=runs_ahead, gap=gap
    )
    events = st.one_of(calm_events + (rough_events if is_rough else []))
    opening = data.draw(st.lists(additions, min_size=2, max_size=5))
    for kind, *values in opening + data.draw(st.lists(events, min_size=8, max_size=30)):
        if kind == "add":
            rig.add(*values)
        elif kind == "step":
            for _ in range(values[0]):
                rig.step()
        elif kind == "abort":
            rig.abort(len(rig.sequences) - 1 - values[0] % len(rig.sequences))
        elif kind == "fail":
            rig.fail_next_step()
        elif kind == "reset":
            rig.scheduler.cache.reset()
        else:
            rig.executor.outcomes.extend(values[0])
    rig.finish()
    assert is_rough or "error" not in rig.endings.values()

    # Whatever is left in the prefix cache must be right, too.
    for sequence in rig.sequences[::-1]:
        rig.add([*sequence.inputs.prompt_token_ids, *rig.tokens[sequence.sequence_id]][:21], 1)
    rig.finish()
    for step in rig.executor.steps:
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= budget
        assert len({chunk.sequence_id for chunk in step.chunks}) == len(step.chunks) <= seqs
    assert sorted(rig.pool.allocate(blocks)) == list(range(blocks))


@pytest.mark.parametrize("budget", [5, 64])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    rig = Rig(budget=budget)
    sequences = [rig.add([*range(32), 40 + number], 1) for number in range(5)]
    rig.finish()
    assert rig.executor.computed_token_count == 32 + 5
    assert [sequence.cached_token_count for sequence in sequences] == [0, 32, 32, 32, 32]
    stats = rig.scheduler.stats()
    assert (stats.prefix_query_count, stats.prefix_hit_count) == (5 * 33, 4 * 32)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_next_turn_finds_the_generated_blocks(depth):
    rig = Rig(depth=depth)
    rig.add([1, 2, 3], 10)
    rig.finish()
    follow_up = rig.add([1, 2, 3, *rig.tokens[0], 4], 2)
    rig.finish()
    assert follow_up.cached_token_count == 12


def test_a_running_sequence_adopts_blocks_that_appear_later():
    rig = Rig(budget=4, depth=1)
    sequence = rig.add(range(17), 1)
    rig.step()
    other = rig.pool.allocate(1)
    rig.pool.publish(other[0], sequence.block_hash(1, 4))
    (chunk,) = rig.scheduler.schedule().chunks
    assert (chunk.start, chunk.block_ids[1]) == (8, other[0])


@pytest.mark.parametrize(("caching", "salt"), [(False, b""), (True, b"tenant")])
def test_nothing_is_shared_without_caching_or_across_salts(caching, salt):
    rig = Rig(caching=caching)
    rig.add(range(9), 1)
    rig.add(range(9), 1, salt=salt)
    rig.finish()
    assert rig.executor.computed_token_count == 18


def test_decoding_goes_on_in_every_step_of_a_long_prefill():
    rig = Rig(budget=8)
    rig.add([1], 30)
    rig.add(range(2, 49), 1)
    rig.finish()
    shapes = [[len(chunk.token_ids) for chunk in step.chunks] for step in rig.executor.steps]
    assert shapes[:8] == [[1, 7]] * 6 + [[1, 5], [1]]
    assert rig.executor.steps[1].chunks[0].token_ids == [PLACEHOLDER_TOKEN]
    assert pickle.loads(pickle.dumps(rig.executor.steps[0])) == rig.executor.steps[0]


@pytest.mark.parametrize("runs_ahead", [True, False])
@pytest.mark.parametrize("depth", [1, 2])
def test_the_youngest_is_preempted_and_recomputed(depth, runs_ahead):
    rig = Rig(blocks=6, depth=depth, runs_ahead=runs_ahead)
    older, younger = rig.add([1, 2], 20), rig.add([3, 4], 20)
    rig.finish()
    assert (older.preemption_count, younger.preemption_count, younger.cached_token_count) == (0, 1, 0)
    assert rig.endings == {0: "length", 1: "length"}


def test_a_failed_step_takes_its_dependents_and_no_others():
    rig = Rig(budget=8)
    rig.add(range(8), 4)
    rig.add([*range(8), 9], 4)
    rig.add([20, 21], 4)
    rig.fail_next_step()
    rig.finish()
    retry = rig.add([*range(8), 9], 4)
    rig.finish()
    assert rig.endings == {0: "error", 1: "error", 2: "length", 3: "length"}
    assert retry.cached_token_count == 0


def test_a_block_that_a_failed_step_should_have_filled_is_never_cached():
    rig = Rig()
    rig.add([1, 2, 3], 2)
    rig.step()
    rig.fail_next_step()
    rig.finish()
    retry = rig.add([1, 2, 3, *rig.tokens[0], 4], 4)
    rig.finish()
    assert (rig.endings[0], retry.cached_token_count) == ("error", 0)


def test_a_step_that_is_refused_fails_like_any_other():
    rig = Rig()
    rig.add([1], 1)
    rig.executor.submit = lambda step: 1 / 0
    (update,) = rig.core.step()
    assert (update.finish_reason, "ZeroDivisionError" in update.error) == ("error", True)


def test_a_dead_executor_stops_the_loop():
    def die(step):
        raise EngineDeadError("a rank was lost")

    rig = Rig()
    rig.add([1], 1)
    rig.executor.before_step = die
    with pytest.raises(EngineDeadError, match="rank"):
        rig.step()


def test_a_sequence_that_can_never_fit_is_refused():
    with pytest.raises(InvalidRequestError, match=r"10 tokens.*holds 8"):
        Rig(blocks=2).add(range(9), 1)
