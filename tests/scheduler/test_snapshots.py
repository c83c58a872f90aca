"""Where states and windows are kept, what that costs, and what is evicted first."""

import random

import pytest

from octavo.config.cache_layout import FEWEST_STATES, FullAttention, SlidingWindow, StatePool, WindowPool
from octavo.scheduler.step import ChunkResult
from tests.scheduler.rig import Rig

BLOCKS = 400


def tokens(count, seed):
    return random.Random(seed).choices(range(50), k=count)


def state_rig(slots=40, budget=512, **settings):
    states = StatePool(BLOCKS * 16 // (slots - FEWEST_STATES) if slots > FEWEST_STATES else 10**9)
    return Rig(BLOCKS, 16, 16, budget, states=states, **settings)


def window_rig(share, **settings):
    return Rig(BLOCKS, 16, groups=(FullAttention(), SlidingWindow(32)), windows=WindowPool(1, share), **settings)


def run(rig, prompt, max_tokens=1, **options):
    sequence = rig.add(prompt, max_tokens, **options)
    rig.finish()
    return sequence


def chunks(rig):
    return [chunk for step in rig.executor.steps for chunk in step.chunks]


def used_slots(rig):
    return {chunk.state.destination for chunk in chunks(rig)}


def test_a_short_prompt_takes_one_step_and_one_slot():
    rig = state_rig()
    run(rig, tokens(96, 0), 20)
    assert (len(chunks(rig)), used_slots(rig)) == (20, {0})


def test_without_prefix_caching_nothing_is_cut_or_kept():
    rig = state_rig(caching=False)
    run(rig, tokens(200, 0), 60, hints=(100,))
    assert (len(chunks(rig)), used_slots(rig)) == (60, {0})


def test_a_long_prompt_is_cut_only_near_its_end_and_keeps_a_snapshot_now_and_then():
    rig, prompt = state_rig(budget=250), tokens(900, 0)
    run(rig, prompt)
    assert [chunk.start for chunk in chunks(rig)] == [0, 250, 500, 736, 880]
    assert run(rig, [*prompt[:800], 51]).cached_token_count == 736


def test_a_branch_that_nothing_announced_is_counted_and_kept_for_the_third_prompt():
    rig, shared = state_rig(), tokens(100, 0)
    found = [run(rig, shared + tokens(100, seed)).cached_token_count for seed in (1, 2, 3)]
    assert (found, rig.scheduler.stats().prefix_recomputed_count) == ([0, 0, 96], 96)


@pytest.mark.parametrize("budget", [40, 512])
@pytest.mark.parametrize("own_count", [0, 70])
def test_prompts_that_arrive_together_compute_their_prefix_once(budget, own_count):
    rig, shared = state_rig(budget=budget), tokens(161, 0)
    for seed in range(1, 6):
        rig.add(shared + tokens(own_count, seed), 1)
    rig.finish()
    # The first may keep its snapshot a block early, as it does near the end of any prompt.
    assert rig.executor.computed_token_count <= 160 + 5 * (1 + own_count) + 4 * 16 * (not own_count)


def test_neither_an_urgent_prompt_nor_one_behind_it_waits_for_another_prompts_snapshot():
    rig, prompt = state_rig(budget=40, chunk=10), tokens(200, 0)
    rig.add(prompt, 1, priority=1)
    rig.step()
    later = [rig.add(prompt, 1, priority=1), rig.add(tokens(9, 1), 1, priority=1), rig.add(prompt, 1)]
    rig.step()
    assert [sequence.is_admitted for sequence in later] == [False, True, True]
    rig.finish()


@pytest.mark.parametrize(("depth", "lookahead"), [(1, 0), (2, 0), (1, 3)])
def test_a_reply_is_kept_near_its_end_in_three_slots(depth, lookahead):
    for length in range(150, 198, 9):
        rig, prompt = state_rig(depth=depth, lookahead=lookahead), tokens(20, 0)
        rig.executor.outcomes.extend([1, 4, 3] * 60 * bool(lookahead))
        rig.add(prompt, 300, hints=(15,))
        while len(rig.tokens[0]) < length:
            rig.step()
        # As a stop string does, whose tokens the next prompt lacks.
        rig.abort(0)
        rig.finish()
        assert len(used_slots(rig)) == 3
        shared = [*prompt, *rig.tokens[0][:-8]]
        assert len(shared) - run(rig, [*shared, 51]).cached_token_count <= 64


def test_a_reply_is_kept_before_its_first_tool_call():
    rig, prompt = state_rig(vocabulary=10**6), tokens(20, 0)
    sequence = rig.add(prompt, 250, hints=(15,))
    reply = rig.executor.model.generate(sequence.inputs, 270)
    sequence.branch_token_ids = frozenset([reply[90]])
    rig.finish()
    assert run(rig, [*prompt, *reply[:100], 51]).cached_token_count == 96


def test_the_steps_of_a_beam_search_read_less_than_a_block_again():
    rig, beam = state_rig(), tokens(140, 0)
    for _ in range(40):
        beam = beam + rig.tokens[(last := run(rig, beam)).sequence_id]
        assert not last.sequence_id or len(beam) - last.cached_token_count <= 17


def test_the_fewest_slots_keep_the_system_message_and_the_start_of_a_long_loop_of_tool_calls():
    rig, system = state_rig(slots=FEWEST_STATES), tokens(70, 0)
    prompt = question = system + tokens(60, 1)
    for seed in range(2, 6):
        sequence = run(rig, prompt, 50, hints=(70, 130 - 3, len(prompt) - 3))
        prompt = prompt + rig.tokens[sequence.sequence_id] + tokens(50, seed)
    assert rig.scheduler.stats().prefix_recomputed_count <= 3 * 48
    assert [run(rig, [*shared, 51]).cached_token_count for shared in (question, system)] == [112, 64]


def test_snapshots_within_a_long_prompt_are_evicted_before_older_ones_at_branch_points():
    rig, system = Rig(BLOCKS, 16, budget=256, states=StatePool(16, most_slots=4)), tokens(70, 0)
    run(rig, system + tokens(10, 1), hints=(70,))
    run(rig, tokens(2200, 2))
    assert len({chunk.state.source for chunk in chunks(rig)}) > 3
    assert run(rig, [*system, 51]).cached_token_count == 64


def test_sequences_leave_a_quarter_of_the_slots_to_snapshots():
    rig = state_rig(slots=8)
    for seed in range(10):
        rig.add(tokens(5, seed), 5)
    rig.step()
    stats = rig.scheduler.stats()
    assert (stats.running_count, stats.cache_usage) == (6, 0.75)
    rig.finish()


def test_a_replica_counts_as_cached_only_what_it_has_a_snapshot_of():
    rig, prompt = state_rig(), tokens(200, 0)
    hashes = run(rig, prompt, hints=(70,)).block_hashes(0, 12, 16)
    count_cached = rig.scheduler.cache.count_cached
    assert (count_cached(hashes, ()), count_cached(hashes[:10], ()), count_cached(hashes[:10], hashes)) == (
        192,
        64,
        160,
    )


def test_a_small_pool_of_windows_keeps_those_before_the_branch_points():
    rig = window_rig(0.06)
    assert rig.scheduler.cache.pools[1].block_count == 31
    prompt = tokens(1000, 0)
    run(rig, prompt, hints=(100, 300))
    found = [rig.scheduler.cache.find_cached(rig.add([*prompt[:end], 51], 1)) for end in (100, 300, 600, 1000)]
    assert [(hit.token_count, hit.matched_count) for hit in found] == [(96, 96), (288, 288), (304, 592), (992, 992)]
    rig.finish()


def test_prompts_that_wait_for_a_snapshot_do_not_search_the_cache_in_every_step(monkeypatch):
    rig, shared = state_rig(chunk=16), tokens(480, 0)
    *_, last = [rig.add(shared + tokens(9, seed), 1) for seed in range(1, 5)]
    cache, searched = rig.scheduler.cache, []
    find_cached = cache.find_cached
    monkeypatch.setattr(cache, "find_cached", lambda sequence: searched.append(sequence) or find_cached(sequence))
    rig.finish()
    assert (searched.count(last), last.cached_token_count) == (2, 480)


def test_a_prompt_goes_on_when_the_one_that_it_waits_for_is_aborted():
    rig, prompt = state_rig(chunk=16), tokens(200, 0)
    rig.add(prompt, 1)
    later = rig.add(prompt, 1)
    rig.step()
    assert not later.is_admitted
    rig.abort(0)
    rig.finish()


def test_nothing_is_preempted_for_a_prompt_while_it_waits_for_a_snapshot():
    rig, prompt = state_rig(slots=8, budget=64, chunk=16), tokens(400, 0)
    rig.add(prompt, 1, call=1)
    for seed in range(1, 9):
        rig.add(tokens(20, seed), 40, call=2)
    rig.step()
    rig.add([*prompt, 1], 1, call=3)
    rig.finish()
    assert rig.scheduler.stats().preemption_count <= 1


def test_a_small_pool_of_windows_keeps_the_one_before_a_replys_first_tool_call():
    rig, prompt = window_rig(0.04, vocabulary=10**6), tokens(20, 0)
    sequence = rig.add(prompt, 600, hints=(15,))
    reply = rig.executor.model.generate(sequence.inputs, 620)
    sequence.branch_token_ids = frozenset([reply[190]])
    rig.finish()
    assert run(rig, [*prompt, *reply[:195], 51]).cached_token_count == 208


@pytest.mark.parametrize(("share", "longest"), [(0, 48), (0.05, 208), (1, 256)])
def test_a_chunk_is_longer_than_the_windows_must_hold_only_while_many_are_free(share, longest):
    rig = window_rig(share, budget=256, sure_chunk=48)
    for seed in range(2):
        rig.add(tokens(400, seed), 3)
    rig.finish()
    assert max(len(chunk.token_ids) for chunk in chunks(rig)) == longest


@pytest.mark.parametrize(("count", "keeps_replies"), [(4, True), (6, False)])
def test_sixteen_slots_serve_conversations_that_overlap(count, keeps_replies):
    """The pool is soon full of what earlier turns have left. No model runs, since only the hits count."""
    rig, rng, system = Rig(4000, 16, budget=512, states=StatePool(16, most_slots=16)), random.Random(0), tokens(100, 0)
    scheduler, expected = rig.scheduler, {}

    def ask(shared, rewritten):
        prompt = shared + rewritten + tokens(rng.randint(60, 200), rng.random())
        sequence = rig.add(prompt, rng.randint(100, 400), hints=(100, len(prompt) - 3))
        expected[sequence] = len(shared)

    for _ in range(count):
        ask(system, [])
    while len(expected) < 30:
        step = scheduler.schedule()
        for update in scheduler.complete(step, [ChunkResult([7] * chunk.samples) for chunk in step.chunks]):
            if update.finish_reason:
                ended = rig.sequences[update.sequence_id]
                prompt = ended.inputs.prompt_token_ids
                reply = [7] * (ended.max_length - len(prompt))
                ask(*((prompt + reply, []) if keeps_replies else (prompt[:-1], [51])))
    later = [sequence for sequence in rig.sequences[count:] if sequence.is_admitted]
    assert max(expected[sequence] - sequence.cached_token_count for sequence in later) <= 64


def test_an_edited_question_goes_on_from_the_reply_before_it_in_a_full_pool():
    rig, history = state_rig(slots=12), tokens(70, 0)
    for seed in range(1, 7):
        before, prompt = history, history + tokens(60, seed)
        history = prompt + rig.tokens[run(rig, prompt, 60, hints=(70, len(prompt) - 3)).sequence_id]
    assert len(before) - run(rig, [*before, 51]).cached_token_count <= 64
