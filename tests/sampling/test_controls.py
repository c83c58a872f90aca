"""Biases, bans, processors and prompt logprobs, against Transformers."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import LLM, EngineArgs, LLMEngine, SamplingParams
from octavo.engine.output_processor import Completion
from octavo.errors import InvalidRequestError
from octavo.ops.cpu.backend import CpuOps
from tests.support.logits import random_token_ids, transformers_logprobs

PROMPT = random_token_ids(33)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, max_model_len=256, max_num_batched_tokens=120) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


def run(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, **params}), use_tqdm=False)[0]


def tokens(llm, **params):
    return run(llm, **params).outputs[0].token_ids


def greedy(oracle, **options):
    return oracle.generate(torch.tensor([PROMPT]), max_new_tokens=16, **options)[0, len(PROMPT) :].tolist()


def test_logit_bias(llm, oracle):
    plain = tokens(llm)
    biases = {plain[0]: -100.0, 77: 2.5, 300: 3.0}
    assert tokens(llm, logit_bias=biases) == greedy(oracle, sequence_bias={(t,): b for t, b in biases.items()}) != plain
    assert tokens(llm, logit_bias={"9": 1e9}) == [9] * 16


def test_allowed_token_ids(llm, oracle):
    allowed = [5, 31, 32, 400, 508]
    assert tokens(llm, allowed_token_ids=allowed) == greedy(oracle, prefix_allowed_tokens_fn=lambda *_: allowed)


def test_bad_words(llm, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    q, z, space, the = (tokenizer.encode(text)[0] for text in ("Q", "Z", " ", " the"))
    assert tokenizer.encode("QZ") == [q, z]
    sampled = {"temperature": 1, "seed": 0, "max_tokens": 150, "allowed_token_ids": [q, z, space, the]}
    before, after = run(llm, **sampled).outputs[0].text, run(llm, **sampled, bad_words=["QZ", "the"]).outputs[0].text
    assert [word in before for word in ("QZ", "the", "ZQ")] == [True, True, True]
    assert [word in after for word in ("QZ", "the", "ZQ")] == [False, False, True]


@pytest.mark.parametrize("field", ["logit_bias", "allowed_token_ids", "stop_token_ids"])
@pytest.mark.parametrize("token_id", [-1, 509])
def test_a_token_outside_the_vocabulary(llm, field, token_id):
    with pytest.raises(InvalidRequestError, match=field):
        run(llm, **{field: {token_id: 1} if field == "logit_bias" else [token_id]})


def test_logits_processors_of_both_signatures(llm, oracle):
    def no_repeats(output, logits):
        logits[output] = -torch.inf
        return logits

    def force_the_prompts_first_token(prompt, output, logits):
        return logits.index_fill(0, torch.tensor(prompt[0]), torch.inf) if len(output) == 4 else logits

    def both(ids, scores):
        output = ids[0, len(PROMPT) :].tolist()
        return force_the_prompts_first_token(PROMPT, output, no_repeats(output, scores[0]))[None]

    [output] = run(llm, logits_processors=[no_repeats, force_the_prompts_first_token], logprobs=0).outputs
    assert output.token_ids == greedy(oracle, logits_processor=[both])
    # Logprobs stay the model's own.
    assert output.logprobs[4][PROMPT[0]].logprob < -1


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda output, logits: 1 / 0, "ZeroDivisionError"),
        (lambda output, logits: exit(), "SystemExit"),
        (lambda output, logits: None, "must return a tensor"),
        (lambda output, logits: logits * torch.nan, "not finite"),
        (lambda output, logits: logits - torch.inf, "no token"),
    ],
)
def test_a_bad_processor_ends_its_own_request_alone(llm, processor, message):
    params = [SamplingParams(logits_processors=[processor]), SamplingParams(temperature=0)]
    broken, healthy = (result.outputs[0] for result in llm.generate([PROMPT] * 2, params, use_tqdm=False))
    assert broken.finish_reason == "error"
    assert message in broken.stop_reason
    assert healthy.token_ids == tokens(llm)


def test_prompt_logprobs_in_chunks_and_on_a_warm_cache(llm, oracle, monkeypatch):
    prompt, widths = random_token_ids(241, seed=5), []
    original = CpuOps.logprobs
    monkeypatch.setattr(CpuOps, "logprobs", lambda ops, x, queries: widths.append(x.rows) or original(ops, x, queries))
    first, second = (run(llm, prompt, prompt_logprobs=2, max_tokens=2, n=2).prompt_logprobs for _ in range(2))
    assert first == second
    assert first[0] is None
    assert max(widths) <= 48
    for entries, token_id, row in zip(first[1:], prompt[1:], transformers_logprobs(oracle, prompt)[:-1], strict=True):
        assert set(entries) == {token_id, *row.topk(2).indices.tolist()}
        assert entries[token_id].logprob == pytest.approx(float(row[token_id]), abs=2e-4)


def test_a_long_prompt_s_scores_are_described_a_step_at_a_time(tiny_llama):
    engine = LLMEngine.from_engine_args(EngineArgs(tiny_llama, max_model_len=256, max_num_batched_tokens=50))
    engine.add_request("0", random_token_ids(200), SamplingParams(prompt_logprobs=1, max_tokens=0))
    counts = []
    with patch.object(Completion, "describe", autospec=True, side_effect=Completion.describe) as describe:
        while engine.has_unfinished_requests():
            outputs = engine.step()
            counts.append(describe.call_count)
    assert counts == [50, 100, 150, 199]
    assert len(outputs[0].prompt_logprobs) == 200


def test_prompt_logprobs_survive_preemption_and_lead_a_stream(llm, tiny_llama):
    params = SamplingParams(prompt_logprobs=0, max_tokens=30, ignore_eos=True)
    expected = run(llm, prompt_logprobs=0).prompt_logprobs
    with LLM(tiny_llama, num_gpu_blocks_override=4, max_num_batched_tokens=3) as small:
        results = small.generate([PROMPT[:14], PROMPT], params, use_tqdm=False)
        assert results[1].metrics.num_preemptions
        assert results[1].prompt_logprobs == expected
        first, *rest = (output.prompt_logprobs for output in small.stream(PROMPT, params))
        assert (first, any(rest)) == (expected, False)


@pytest.mark.parametrize("length", [1, 256])
def test_scoring_alone(llm, length):
    result = run(llm, random_token_ids(length), prompt_logprobs=0, max_tokens=0)
    assert len(result.prompt_logprobs) == length
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "length")


def test_best_of_keeps_the_likeliest(llm):
    every = run(llm, temperature=1, seed=4, n=6, logprobs=0).outputs
    best = run(llm, temperature=1, seed=4, n=2, best_of=6).outputs
    expected = sorted(every, key=lambda output: -output.cumulative_logprob)[:2]
    assert [(o.index, o.token_ids, o.logprobs) for o in best] == [
        (i, o.token_ids, None) for i, o in enumerate(expected)
    ]


def test_truncation(llm):
    assert run(llm, truncate_prompt_tokens=5).prompt_token_ids == PROMPT[-5:]
    assert run(llm, PROMPT * 20, truncate_prompt_tokens=-1).prompt_token_ids == (PROMPT * 20)[-240:]


def test_a_salt_keeps_prefixes_apart(llm):
    prompts = [{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in ("a", "b", "a")]
    assert [run(llm, prompt).num_cached_tokens for prompt in prompts] == [0, 0, 32]


def test_priority(llm, tiny_llama):
    with LLM(tiny_llama, scheduling_policy="priority", max_num_seqs=1) as ranked:
        results = ranked.generate([PROMPT] * 4, priority=[2, -1, 2, 0], use_tqdm=False)
    assert sorted(range(4), key=lambda index: results[index].metrics.first_token_ts) == [1, 3, 0, 2]
    with pytest.raises(InvalidRequestError, match="scheduling-policy priority"):
        llm.generate([PROMPT], priority=[1])


def test_fields_that_we_lack():
    assert SamplingParams(use_beam_search=False, length_penalty=1.0, flat_logprobs=True) == SamplingParams()
    with pytest.raises(ValueError, match=r"LLM\.beam_search"):
        SamplingParams(use_beam_search=True)
    with pytest.raises(ValueError, match="Did you mean temperature"):
        SamplingParams(temprature=0)
