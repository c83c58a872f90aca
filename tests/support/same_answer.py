"""Checks that a request's tokens and logprobs do not depend on anything around it."""

import random
from contextlib import contextmanager
from unittest.mock import patch

from octavo import LLM, SamplingParams
from octavo.executor.speculation import speculator


def answers(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    return results, [
        (
            list(result.outputs[0].token_ids),
            [{token: entry.logprob for token, entry in position.items()} for position in result.outputs[0].logprobs],
        )
        for result in results
    ]


def assert_same_answer(model, *, vocabulary_size=509, prompt_length=250, max_tokens=20, **arguments):
    """The prompt ends just before a span of keys does, so that the output crosses into the next."""
    rng = random.Random(0)
    prompt = [rng.randrange(vocabulary_size) for _ in range(prompt_length)]
    common = {"max_tokens": max_tokens, "logprobs": 5, "ignore_eos": True}
    ours = [
        SamplingParams(temperature=0, **common),
        SamplingParams(temperature=0.9, seed=11, top_p=0.95, repetition_penalty=1.1, **common),
    ]
    others = [[rng.randrange(vocabulary_size) for _ in range(rng.randint(1, 40))] for _ in range(15)]
    other_params = [SamplingParams(**{**common, "max_tokens": rng.randint(4, max_tokens)}) for _ in others]

    def start(**settings):
        return LLM(model, **{"backend": "cpu", "num_threads": 2, **arguments, **settings})

    # The other engines speculate, as is the default.
    with start(speculation=False, speculative_config=None) as llm:
        has_states = llm._input_processor.config.cache_layout.states is not None
        expected = []
        for params in ours:
            llm.reset_prefix_cache()
            results, found = answers(llm, [prompt], params)
            assert results[0].num_cached_tokens == 0
            expected += found
        assert expected[0][0] != expected[1][0]

        results, found = answers(llm, [prompt] * 2, ours)
        assert all(result.num_cached_tokens >= prompt_length - 16 for result in results)
        assert found == expected, "on a warm cache"

        llm.reset_prefix_cache()
        mixed = [*other_params[:7], *ours, *other_params[7:]]
        assert answers(llm, [*others[:7], prompt, prompt, *others[7:]], mixed)[1][7:9] == expected, "among others"

    for settings in (
        {"max_num_batched_tokens": 37, "enable_prefix_caching": False},
        {"enforce_eager": True, "block_size": 48},
        {"num_threads": 1},
    ):
        with start(**settings) as llm:
            assert answers(llm, [prompt] * 2, ours)[1] == expected, settings

    # The older requests and our prompt fit, but their outputs do not, even with the blocks that a window frees.
    older_count = -(-prompt_length // 16)
    blocks = 2 * older_count
    if has_states:
        # So small a cache has the states of only a few sequences.
        older_count, blocks = 1, older_count + 1
    with start(num_gpu_blocks_override=blocks, enable_prefix_caching=False) as llm:
        for params, answer in zip(ours, expected, strict=True):
            older_params = [SamplingParams(**common)] * older_count
            results, found = answers(llm, [*[prompt[:3]] * older_count, prompt], [*older_params, params])
            assert results[-1].metrics.num_preemptions > 0
            assert found[-1] == answer, "after preemption"


@contextmanager
def drafts_of_random_lengths():
    """So that nothing depends on a clock. Gives a list that gets (drafted, accepted) for each draft."""
    numbers, seen, accept = random.Random(1), [], speculator._accept

    def choose_at_random(candidates, *_, budget, **__):
        for candidate in candidates:
            candidate.length = min(budget, numbers.randint(0, len(candidate.chances)))
            budget -= candidate.length

    def accept_and_note(draft, model_output):
        accept(draft, model_output)
        seen.append((draft.result.draft_count, draft.result.accepted_count))

    changes = {"can_pay": lambda *_, **__: True, "choose_lengths": choose_at_random, "_accept": accept_and_note}
    with patch.multiple(speculator, **changes):
        yield seen


def assert_same_answer_with_drafts(model, speculative_config=None, **arguments):
    """A second prompt holds the first answer, and so starts from what the steps with drafts left in the cache."""
    # Random weights repeat themselves only when few tokens are allowed.
    params = SamplingParams(temperature=2, seed=3, allowed_token_ids=[70, 71], max_tokens=90, logprobs=2)
    prompts = [random.Random(length).choices(range(3, 509), k=length) for length in (130, 141)]

    def converse(**settings):
        with LLM(model, backend="cpu", num_threads=1, **settings) as llm:
            first = answers(llm, prompts, params)[1]
            results, second = answers(
                llm, [own + reply for own, (reply, _) in zip(prompts, first, strict=True)], params
            )
        assert all(len(result.prompt_token_ids) - result.num_cached_tokens <= 64 for result in results)
        return first, second

    with drafts_of_random_lengths() as drafts:
        found = converse(speculative_config=speculative_config or {"method": "ngram"}, **arguments)
    assert found == converse(speculation=False)
    assert any(0 < accepted < drafted for drafted, accepted in drafts)
