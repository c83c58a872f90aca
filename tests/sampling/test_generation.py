"""Sampling parameters, from `LLM` down to the kernels, against Transformers."""

import collections

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, SamplingParams
from octavo.sampling.random_stream import uniform
from tests.support.logits import random_token_ids, transformers_logprobs

PROMPT = random_token_ids(40)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, tiny_llama):
    with LLM(tiny_llama, backend=request.param) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


def complete(llm, **params):
    return llm.generate(PROMPT, SamplingParams(**params), use_tqdm=False)[0].outputs


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.slow
def test_greedy_with_a_repetition_penalty(llm, oracle, penalty):
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=60, do_sample=False, repetition_penalty=penalty)
    [output] = complete(llm, temperature=0, max_tokens=60, repetition_penalty=penalty)
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()


def test_presence_and_frequency_count_the_output_alone(llm, oracle):
    [output] = complete(
        llm, temperature=0, max_tokens=80, ignore_eos=True, presence_penalty=1.0, frequency_penalty=-0.7
    )
    counts = torch.zeros(509)
    rows = transformers_logprobs(oracle, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    for row, token_id in zip(rows, output.token_ids, strict=True):
        assert (row - 1.0 * (counts > 0) + 0.7 * counts).argmax() == token_id
        counts[token_id] += 1
    assert counts.max() > 2


def test_min_tokens_bans_the_end_until_it_is_reached(llm, oracle):
    end = complete(llm, temperature=0)[0].token_ids[2]
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=30, min_new_tokens=3, eos_token_id=[2, end])
    [output] = complete(llm, temperature=0, max_tokens=30, min_tokens=3, stop_token_ids=[end])
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()
    assert len(complete(llm, temperature=0, min_tokens=2, stop_token_ids=[end])[0].token_ids) == 3


def test_logprobs_are_those_of_the_model_before_any_processing(llm, oracle):
    [output] = complete(llm, temperature=1.7, seed=3, logprobs=3, repetition_penalty=1.4, ignore_eos=True)
    rows = transformers_logprobs(oracle, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    for row, token_id, entries in zip(rows, output.token_ids, output.logprobs, strict=True):
        assert set(entries) == {token_id, *row.topk(3).indices.tolist()}
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(float(row[token]), abs=2e-4)
            assert entry.rank == 1 + (row > row[token]).sum()


def test_samples_follow_the_models_distribution(llm, oracle):
    top = (transformers_logprobs(oracle, PROMPT)[-1] / 0.5).topk(4)
    counts = collections.Counter(
        o.token_ids[0] for o in complete(llm, n=600, temperature=0.5, top_k=4, max_tokens=1, seed=0)
    )
    assert set(counts) == set(top.indices.tolist())
    expected = top.values.softmax(0) * 600
    # The 99.9th percentile of chi-squared with three degrees of freedom.
    assert ((torch.tensor([counts[token] for token in top.indices.tolist()]) - expected) ** 2 / expected).sum() < 16.3


def test_the_random_stream_is_splitmix64():
    # Seed 0 is a fixed point of the mixer, so these are the generator's published first outputs.
    assert [uniform(0, position) for position in range(2)] == [
        (0xE220A8397B1DCDAF >> 11) / 2**53,
        (0x6E789E6AA1B965F4 >> 11) / 2**53,
    ]
