import random

import pytest

from octavo.config.cache_layout import CacheLayout, FullAttention, SlidingWindow, StatePool, WindowPool
from octavo.errors import InvalidRequestError
from octavo.scheduler.step import NO_BLOCK
from tests.scheduler.rig import Rig

FULL = FullAttention()
WINDOWS = (SlidingWindow(8),)
MIXED = (FULL, SlidingWindow(8), SlidingWindow(8))


def held(block_ids, groups, column):
    return sum(block_id != NO_BLOCK for block_id in block_ids[column :: len(groups)])


def run_random_traffic(seed, choose_layout):
    """Returns the rig, after checking every answer and every block."""
    rng = random.Random(seed)
    layout = choose_layout(lambda: SlidingWindow(rng.randint(1, 9)), StatePool(rng.choice([2, 30, 1000])))
    block_size, budget = rng.randint(1, 4), rng.randint(1, 12)
    blocks = CacheLayout(block_size, budget, **layout).count_blocks(32) + rng.choice([0, 0, 1, 4, 30])
    depth, runs_ahead = rng.choice([(1, True), (2, True), (3, False)])
    settings = {"runs_ahead": runs_ahead, "lookahead": 0 if depth == 2 else rng.choice([0, 3]), **layout}
    rig = Rig(blocks, block_size, rng.randint(2, 6), budget, depth, rng.random() < 0.85, vocabulary=3, **settings)
    outcomes = [1, "NaN", 0, 2, 3, 4]
    for _ in range(50):
        event = rng.random()
        if event < 0.25 or not rig.sequences:
            prompt = [rng.randint(0, 1)] * rng.randint(1, 18) + rng.choices(range(3), k=rng.randint(0, 3))
            hints = tuple(rng.choices(range(len(prompt)), k=rng.randint(0, 2)))
            rig.add(prompt, rng.randint(1, 12), seed=rng.randint(0, 1), priority=rng.randint(0, 2), hints=hints)
        elif event < 0.3:
            rig.abort(rng.randrange(len(rig.sequences)))
        elif event < 0.33:
            rig.fail_next_step()
        elif event < 0.35:
            rig.scheduler.cache.reset()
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
    for pool in rig.scheduler.cache.pools:
        assert sorted(pool.allocate(pool.block_count)) == list(range(pool.block_count))
    return rig


@pytest.mark.parametrize(
    "choose_layout",
    [
        pytest.param(lambda window, states: {"groups": (window(),)}, id="window"),
        pytest.param(lambda window, states: {"groups": (FULL, *[window()] * 2)}, id="full and window"),
        pytest.param(lambda window, states: {"groups": (window(), window())}, id="two windows"),
        pytest.param(
            lambda window, states: {"groups": (FULL, window()), "windows": WindowPool(1, 0.2)}, id="two pools"
        ),
        pytest.param(lambda window, states: {"states": states}, id="state"),
        pytest.param(
            lambda window, states: {
                "groups": (FULL, window(), window()),
                "windows": WindowPool(2, 1),
                "states": states,
            },
            id="all kinds",
        ),
    ],
)
@pytest.mark.slow
def test_pressure_aborts_and_failures_leak_no_block_and_change_no_answer(choose_layout, caplog, monkeypatch):
    caplog.set_level("CRITICAL", "octavo")
    # These sequences are short.
    for name, value in {"SPACING": 3, "_UNSURE_TOKENS": 1, "_SHORTEST_INTERVAL": 8, "SHORTEST_KEPT": 6}.items():
        monkeypatch.setattr(f"octavo.scheduler.cache.states.{name}", value)
    rigs = [run_random_traffic(seed, choose_layout) for seed in range(20)]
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
        rig.pool.withdraw(window_blocks[row] for row in lost_rows)
        cached_counts.append(rig.scheduler.cache.find_cached(first).token_count)
    assert cached_counts == [40, 24]
