import pytest

from tests.scheduler.rig import Rig


def members(step):
    return [chunk.sequence_id for chunk in step.chunks]


def in_flight(rig):
    """The steps that are in flight together once no more can be submitted."""
    seen = []
    rig.executor.before_step = lambda step: seen.append([step, *(later for later, _ in rig.executor._in_flight)])
    rig.step()
    return seen[0]


@pytest.mark.parametrize(
    ("depth", "count", "sizes"), [(1, 5, [5]), (2, 1, [1]), (2, 8, [4, 4]), (3, 4, [1, 1, 2]), (4, 3, [1, 1, 1])]
)
def test_sequences_that_start_together_are_spread_over_the_stages(depth, count, sizes):
    rig = Rig(depth=depth, runs_ahead=False)
    for number in range(count):
        rig.add([number], 20)
    rig.step()
    for _ in range(12):
        steps = in_flight(rig)
        assert sorted(len(step.chunks) for step in steps) == sizes
        assert sorted(each for step in steps for each in members(step)) == list(range(count))
    rig.finish()


def test_the_steps_even_out_after_arrivals_and_aborts():
    rig = Rig(depth=2, runs_ahead=False)

    def steady_sizes():
        return [sorted(len(step.chunks) for step in in_flight(rig)) for _ in range(6)][-2:]

    rig.add([0], 28)
    rig.step()
    for number in range(1, 8):
        rig.add([number], 28)
    assert steady_sizes() == [[4, 4]] * 2
    for sequence_id in members(rig.executor.steps[-1]):
        rig.abort(sequence_id)
    assert steady_sizes() == [[2, 2]] * 2
    rig.finish()


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    rig = Rig(depth=3, budget=8, runs_ahead=False)
    rig.add(range(30), 2)
    assert [step.chunks[0].start for step in in_flight(rig)] == [0, 8, 16]
    rig.finish()


def test_a_prompt_gets_the_tokens_that_paused_sequences_leave():
    rig = Rig(depth=2, budget=8, runs_ahead=False)
    for number in range(4):
        rig.add([number], 20)
    rig.step()
    rig.add(range(5, 45), 1)
    assert [[len(chunk.token_ids) for chunk in step.chunks] for step in in_flight(rig)] == [[1, 1, 6]] * 2
    rig.finish()
