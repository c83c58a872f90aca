import random

import pytest

from octavo import LLM, EngineArgs
from octavo.config.speculation import read_speculation
from octavo.errors import ConfigurationError
from octavo.executor import worker
from octavo.executor.speculation.acceptance import Acceptance
from octavo.executor.speculation.costs import StepCosts
from octavo.executor.speculation.lengths import can_pay, choose_lengths
from octavo.executor.speculation.ngrams import NgramFinder
from octavo.executor.speculation.proposer import DraftCandidate
from tests.support.tiny_models import save_tiny_model


def test_the_match_is_the_longest_there_is():
    tokens = random.Random(0).choices(range(5), k=300)
    index = NgramFinder(tokens[:3], 2, 4)
    for end in range(4, len(tokens)):
        index.append(tokens[end - 1])
        follows = {
            length: {tokens[at] for at in range(length, end) if tokens[at - length : at] == tokens[end - length : end]}
            for length in (2, 3, 4)
        }
        longest = max((length for length in follows if follows[length]), default=0)
        for built in (index, NgramFinder(tokens[:end], 2, 4)):
            assert min(built.match_length, 4) == longest
            assert built.propose(1)[0] in follows[longest] if longest else built.propose(1) == []


def test_a_loop_is_proposed_past_the_end():
    assert NgramFinder([9, 1, 2, 1, 2], 1, 3).propose(5) == [1, 2, 1, 2, 1]


def test_a_copy_goes_on_from_where_an_edit_broke_it_off():
    source = [*range(100, 120), 7, 1, *range(120, 160), 1, 200]
    finder = NgramFinder(source, 1, 4)
    for token in [*range(100, 120), 8, 1]:
        finder.append(token)
    assert finder.propose(3) == [120, 121, 122]


def six_for_one(token_count):
    return 20 + 2 * max(0, token_count - 6)


def steady_length(chance, sequence_count, draft_seconds=0.0, cost=six_for_one, gap=0):
    """On a simulated machine, which has read a prompt."""
    costs = StepCosts()
    costs.record(512, cost(512))
    for _ in range(60):
        candidates = [DraftCandidate(None, None, [chance] * 16) for _ in range(sequence_count)]
        sizes = {"sampled_count": sequence_count, "token_count": sequence_count, "budget": 64, "gap": gap}
        choose_lengths(candidates, costs, lambda depth, _: depth * draft_seconds, **sizes)
        token_count = sum(1 + candidate.length for candidate in candidates)
        costs.record(token_count, cost(token_count))
    return max(candidate.length for candidate in candidates)


def test_lengths_follow_acceptance_and_load():
    assert steady_length(0.98, 1) == 16
    assert 2 <= steady_length(0.6, 1) <= 5
    assert steady_length(0.05, 1) == 0
    assert steady_length(0.6, 32) == 0
    assert steady_length(0.6, 1, draft_seconds=15) == 0


def test_a_cheap_prompt_does_not_make_drafts_look_cheap_with_experts():
    def experts(token_count):
        return 10 + token_count + 160 * (1 - 0.9**token_count)

    assert steady_length(0.4, 1, cost=experts) == 0
    assert steady_length(0.98, 1, cost=experts) > 10


def test_a_step_beside_a_stream_keeps_the_gap_or_takes_at_most_two_plain_ones():
    def cost(token_count):
        return 18 + 2 * token_count

    assert [steady_length(0.98, 1, cost=cost, gap=gap) for gap in (0, 45, 5)] == [16, 12, 10]


def test_no_draft_is_looked_for_in_a_step_that_arithmetic_bounds():
    costs = StepCosts()
    for token_count in (1, 6, 64, 512):
        costs.record(token_count, six_for_one(token_count))
    assert [can_pay(costs, sampled_count=count, token_count=count, budget=64) for count in (1, 64)] == [True, False]


def test_one_slow_step_is_outvoted_and_old_costs_are_forgotten():
    costs = StepCosts()
    for token_count, seconds in [(1, 10), (1, 500), (1, 10), (6, 400), (11, 30)]:
        costs.record(token_count, seconds)
    assert [costs.estimate(count) for count in (1, 6, 21)] == [10, 20, 50]
    for _ in range(500):
        costs.record(1, 10)
    assert costs.estimate(11) == 10


def test_acceptance_falls_and_comes_back():
    engine = Acceptance(0.5)
    sequence = Acceptance(engine)
    for is_right in (False, True):
        for _ in range(60):
            sequence.record(is_right)
        assert abs(sequence.rate - is_right) < 0.15
    assert Acceptance(engine).rate == pytest.approx(engine.rate)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, "does not support the method 'eagle'"),
        ({"method": ["ngram"]}, "does not support the method"),
        ({"num_speculative_tokens": 3}, "name a draft model"),
        ({"method": "draft_model"}, "name a draft model"),
        ({"method": "ngram", "prompt_lookup_mx": 3}, "Did you mean prompt_lookup_max"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "at least 1"),
        ({"method": "ngram", "num_speculative_tokens": 65}, "at most 64"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "must be an integer"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "must not be above"),
        ({"method": "ngram", "model": "small"}, "model does not apply"),
        ({"model": "small", "prompt_lookup_max": 3}, "does not apply"),
        ({"model": "small", "draft_tensor_parallel_size": 2}, "never split"),
        ({"model": 7}, "must be a string"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(tiny_llama, monkeypatch, config, message):
    monkeypatch.delattr(worker.Worker, "_load")
    with pytest.raises(ConfigurationError, match=message):
        LLM(tiny_llama, speculative_config=config)


def test_unfit_drafts_are_refused_before_weights_load(tiny_llama, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    monkeypatch.delattr(worker.Worker, "_load")
    other = save_tiny_model(tmp_path)
    Tokenizer(models.BPE({chr(300 + n): n for n in range(509)}, [])).save(f"{other}/tokenizer.json")
    with pytest.raises(ConfigurationError, match="has other tokens"):
        LLM(tiny_llama, speculative_config={"model": other})
    with pytest.raises(ConfigurationError, match="runs in ranks"):
        LLM(tiny_llama, speculative_config={"model": tiny_llama}, tensor_parallel_size=2)


def test_older_flags():
    found = read_speculation(EngineArgs("m", speculative_model="[ngram]", ngram_prompt_lookup_min=6))
    assert (found.model, found.prompt_lookup_min, found.prompt_lookup_max) == (None, 6, 6)
    found = read_speculation(EngineArgs("m", speculative_model="small", num_speculative_tokens=2))
    assert (found.model, found.num_speculative_tokens) == ("small", 2)


def test_both_caches_share_the_limit(tiny_llama):
    def block_count(**settings):
        with LLM(tiny_llama, kv_cache_memory_bytes=2**22, **settings) as llm:
            return llm._input_processor.config.block_count

    assert block_count(speculative_config={"model": tiny_llama}) == block_count() // 2
