import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, SamplingParams
from octavo.sampling_params import BeamSearchParams

PROMPTS = [[5, 80, 300, 41], [17] * 20]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, max_logprobs=1, max_model_len=32) as llm:
        yield llm


@pytest.mark.parametrize(("width", "limit"), [(1, None), (3, 1), (12, None)])
@pytest.mark.slow
def test_beams_equal_those_of_transformers(llm, tiny_llama, width, limit):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.generation_config.eos_token_id = None
    results = llm.beam_search(PROMPTS, BeamSearchParams(width, 6, ignore_eos=True), concurrency_limit=limit)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), num_beams=width, num_return_sequences=width, max_new_tokens=6)
        assert [beam.tokens for beam in result.sequences] == expected.tolist()
        with torch.no_grad():
            logprobs = model(expected).logits[:, -7:-1].log_softmax(-1).gather(2, expected[:, -6:, None])
        assert [beam.cum_logprob for beam in result.sequences] == pytest.approx(logprobs.sum((1, 2)).tolist(), abs=1e-3)
        assert result.sequences[0].text == llm.get_tokenizer().decode(expected[0], skip_special_tokens=True)


def test_an_end_token_ends_a_beam_and_the_penalty_ranks_it(llm, tiny_llama):
    prompt = PROMPTS[0]
    (end,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].token_ids
    with LLM(tiny_llama, override_generation_config={"eos_token_id": end}) as ending:
        short, shown, long = (
            ending.beam_search(prompt, BeamSearchParams(2, 5, **values))[0].sequences[0]
            for values in ({}, {"include_stop_str_in_output": True}, {"length_penalty": 8})
        )
    decode = llm.get_tokenizer().decode
    assert (short.tokens, short.finish_reason, short.text) == ([*prompt, end], "stop", decode(prompt))
    assert shown.text == decode([*prompt, end])
    assert (len(long.tokens), len(long.logprobs), long.finish_reason) == (9, 5, "length")


def test_the_context_ends_a_search(llm):
    (result,) = llm.beam_search([[9] * 30], BeamSearchParams(2, 100, ignore_eos=True))
    assert [len(beam.tokens) for beam in result.sequences] == [32, 32]


def test_refusals(llm):
    with pytest.raises(ValueError, match="beam_width"):
        BeamSearchParams(0, 5)
    with pytest.raises(ValueError, match="structured_outputs"):
        BeamSearchParams(2, 5, structured_outputs=object())
    with pytest.raises(ValueError, match="BeamSearchParams"):
        llm.beam_search("a", SamplingParams())
    with pytest.raises(ValueError, match="concurrency_limit"):
        llm.beam_search("a", BeamSearchParams(2, 5), concurrency_limit=0)
