import random

import pytest

from octavo.config.cache_layout import CacheLayout, FullAttention, RecurrentState, SlidingWindow
from octavo.errors import InvalidRequestError
from octavo.scheduler.step import NO_BLOCK
from tests.scheduler.rig import Rig

FULL, STATE = FullAttention(), RecurrentState()
WINDOWS = (SlidingWindow(8),)
MIXED = (FULL, SlidingWindow(8), SlidingWindow(8))
HYBRID = (FULL, STATE, STATE)


def held(block_ids, groups, column):
    return sum(block_id != NO_BLOCK for block_id in block_ids[column :: len(groups)])


def run_random_traffic(seed, choose_groups):
    """Returns the rig, after checking every answer and every block."""
    rng = random.Random(seed)
    groups = choose_groups(lambda: SlidingWindow(rng.randint(1, 9)))
    block_size, budget = rng.randint(1, 4), rng.randint(1, 12)
    blocks = CacheLayout(block_size, budget, groups).count_blocks(32) + rng.choice([0, 0, 1, 4, 30])
    depth, runs_ahead = rng.choice([(1, True), (2, True), (3, False)])
    has_placeholders = depth == 2
    settings = {"runs_ahead": runs_ahead, "groups": groups, "lookahead": 0 if has_placeholders else rng.choice([0, 3])}
    rig = Rig(blocks, block_size, rng.randint(2, 6), budget, depth, rng.random() < 0.85, vocabulary=3, **settings)
    # A state cannot go back, as it would have to after no token, or after several with a step in flight.
    outcomes = [1, "NaN"] + [0] * (STATE not in groups) + [2, 3, 4] * (STATE not in groups or not has_placeholders)
    for _ in range(50):
        event = rng.random()
        if event < 0.25 or not rig.sequences:
            prompt = [rng.randint(0, 1)] * rng.randint(1, 18) + rng.choices(range(3), k=rng.randint(0, 3))
            rig.add(prompt, rng.randint(1, 12), seed=rng.randint(0, 1), priority=rng.randint(0, 2))
        elif event < 0.3:
            rig.abort(rng.randrange(len(rig.sequences)))
        elif event < 0.33:
            rig.fail_next_step()
        elif event < 0.35:
            rig.scheduler.pool.withdraw_all()
        elif event < 0.5:
            rig.executor.outcomes.extend(rng.choices(outcomes, k=3))
        else:
            rig.step()
            rig.step()
    rig.finish()
    # Whatever is left in the prefix cache must be right, too.
    for sequence in rig.sequences[::-1]:
        rig.add([*sequence.inputs.prompt_token_ids, *rig.tokens[sequence.sequence_id]][:32], 1)
    rig.finish()
    assert sorted(rig.scheduler.pool.allocate(blocks * len(groups))) == list(range(blocks * len(groups)))
    return rig


@pytest.mark.parametrize(
    "choose_groups",
    [
        pytest.param(lambda window: (window(),), id="window"),
        pytest.param(lambda window: (FULL, *[window()] * 2), id="full and window"),
        pytest.param(lambda window: (window(), window()), id="two windows"),
        pytest.param(lambda window: (STATE,), id="state"),
        pytest.param(lambda window: (FULL, STATE, window(), STATE), id="all kinds"),
    ],
)
@pytest.mark.slow
def test_pressure_aborts_and_failures_leak_no_block_and_change_no_answer(choose_groups, caplog):
    caplog.set_level("CRITICAL", "octavo")
    rigs = [run_random_traffic(seed, choose_groups) for seed in range(20)]
    stats = [rig.scheduler.stats() for rig in rigs]
    assert sum(each.preemption_count for each in stats) and sum(each.prefix_hit_count for each in stats)
    assert {"abort", "error", "length"} == {ending for rig in rigs for ending in rig.endings.values()}


def test_a_window_of_one_token_has_hits_only_for_tokens_that_were_computed():
    rig = Rig(blocks=5, block_size=1, budget=4, groups=(SlidingWindow(1),))
    sequences = [rig.add([1, 1, 1, 1, 2 + number, 3, 4], 3) for number in range(6)]
    rig.finish()
    assert {sequence.cached_token_count for sequence in sequences} <= {0, 4}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("caching", [False, True])
def test_a_sequence_holds_only_its_window_and_the_steps_in_flight(depth, caching):
    rig = Rig(budget=6, depth=depth, caching=caching, groups=MIXED)
    rig.add(range(60), 40)
    rig.finish()
    chunks = [chunk for step in rig.executor.steps for chunk in step.chunks]
    for index, chunk in enumerate(chunks):
        row_count = -(-(chunk.start + len(chunk.token_ids)) // 4)
        first_key = max(0, chunks[max(0, index + 1 - depth)].start - 7)
        assert [held(chunk.block_ids, MIXED, column) for column in range(3)] == [
            row_count,
            *[row_count - first_key // 4] * 2,
        ]


def test_a_sequence_may_be_longer_than_the_cache_if_its_window_fits():
    # A window of 8 and a chunk of 6 span 13 keys, which may lie in 4 blocks.
    rig = Rig(blocks=4, budget=6, groups=WINDOWS)
    sequence = rig.add(range(300), 100)
    rig.finish()
    assert (rig.endings, sequence.preemption_count) == ({0: "length"}, 0)
    with pytest.raises(InvalidRequestError, match=r"400 tokens.*holds 12\."):
        Rig(blocks=3, budget=6, groups=WINDOWS).add(range(300), 100)


@pytest.mark.parametrize("groups", [WINDOWS, MIXED])
@pytest.mark.parametrize("budget", [5, 64])
def test_windows_keep_the_prefix_hits_of_full_attention(groups, budget):
    rig, system = Rig(budget=budget, groups=groups), list(range(32))
    together = [rig.add([*system, *[40 + number] * 30], 10) for number in range(3)]
    rig.finish()
    prompt = together[0].inputs.prompt_token_ids
    later = [rig.add(tokens, 1) for tokens in (prompt, [*prompt, *rig.tokens[0], 1, 2], [*system, 1, 2])]
    rig.finish()
    assert [sequence.cached_token_count for sequence in together + later] == [0, 32, 32, 60, 68, 32]


def test_a_hit_needs_only_the_window_before_it_and_falls_back_to_an_earlier_one():
    rig = Rig(groups=MIXED[:2])
    first = rig.add(range(41), 1)
    rig.finish()
    [chunk] = rig.executor.steps[0].chunks
    window_blocks = chunk.block_ids[1::2]
    cached_counts = []
    for lost_rows in ([0, 1, 2, 6, 7], [9]):
        rig.scheduler.pool.withdraw(window_blocks[row] for row in lost_rows)
        cached_counts.append(rig.scheduler.cache.find_cached(first).token_count)
    assert cached_counts == [40, 24]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_state_is_restored_from_the_snapshot_near_the_end_of_a_prompt(depth):
    rig = Rig(depth=depth, groups=HYBRID)
    rig.add(range(22), 20)
    rig.finish()
    # Decoding copies nothing, and holds one block in each group with a state.
    assert [len(step.copies) for step in rig.executor.steps if step.copies] == [2]
    assert held(rig.executor.steps[10].chunks[0].block_ids, HYBRID, 1) == 1
    next_turn, branch = rig.add([*range(22), *rig.tokens[0], 1], 5), rig.add([*range(12), 1], 5)
    rig.finish()
    assert (next_turn.cached_token_count, branch.cached_token_count) == (20, 0)


def test_a_preempted_sequence_does_not_write_to_a_snapshot_beyond_its_prompt():
    rig = Rig(depth=1, groups=HYBRID)
    preempted = rig.add([1, 2], 12)
    longer = [1, 2, *rig.executor.model.generate(preempted.inputs, 9)]
    rig.add(longer, 1)
    while len(rig.tokens[0]) < 8:
        rig.step()
    rig.scheduler._preempt(preempted)
    rig.finish()
    again = rig.add(longer, 5)
    rig.finish()
    assert again.cached_token_count == 8


def test_without_prefix_caching_a_state_is_never_copied():
    rig = Rig(budget=8, caching=False, groups=HYBRID)
    rig.add(range(22), 20)
    rig.finish()
    assert not any(step.copies for step in rig.executor.steps)
