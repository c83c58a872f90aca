"""One request's fault or extreme value changes no other's answer, in its batch or in the blocks that it leaves."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from octavo import LLM, SamplingParams
from octavo.errors import InvalidRequestError
from octavo.sampling.grammar import Grammar
from octavo.sampling_params import StructuredOutputsParams
from tests.support.logits import random_token_ids
from tests.support.tiny_models import VOCABULARY_SIZE

POISON = 77
GOOD = [[token_id for token_id in random_token_ids(length) if token_id != POISON] for length in (3, 21, 40)]
PLAIN = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, logit_bias={POISON: -100})


def answers(outputs):
    return [(output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in outputs]


def run_beside(llm, prompt, params):
    """Returns the request's completion, having checked its neighbours and those that come after it."""
    llm.reset_prefix_cache()
    alone = answers(llm.generate(GOOD, PLAIN, use_tqdm=False))
    llm.reset_prefix_cache()
    own, *others = llm.generate([prompt, *GOOD], [params] + [PLAIN] * len(GOOD), use_tqdm=False)
    llm.reset_prefix_cache()
    assert answers(others) == alone == answers(llm.generate(GOOD, PLAIN, use_tqdm=False))
    return own.outputs[0]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, max_model_len=128, num_threads=1, speculative_config={"method": "ngram"}) as llm:
        yield llm


@pytest.mark.parametrize(("backend", "cache"), [("cpu", "float32"), ("cpu", "float16"), ("reference", "auto")])
def test_numbers_that_are_not_finite_stay_in_their_own_request(tiny_llama, tmp_path, backend, cache):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    # So few blocks that every one is invalidated, and then used again.
    with LLM(folder, backend=backend, kv_cache_dtype=cache, max_model_len=128, num_gpu_blocks_override=8) as llm:
        clean = llm.generate(GOOD, PLAIN, use_tqdm=False)
        # It shares its first block with a good prompt.
        invalid, *beside = llm.generate([GOOD[2][:20] + [POISON] * 100, *GOOD], PLAIN, use_tqdm=False)
        after = llm.generate(GOOD, PLAIN, use_tqdm=False)
    assert invalid.outputs[0].finish_reason == "error"
    assert "not finite" in invalid.outputs[0].stop_reason
    expected = [token_ids for token_ids, _ in answers(clean)]
    assert [token_ids for token_ids, _ in answers(beside + after)] == expected * 2


class Panic(BaseException):
    pass


@pytest.mark.parametrize("method", ["copy", "allowed_bits", "accept"])
@pytest.mark.parametrize("kind", [RuntimeError, Panic])
def test_a_fault_in_a_grammar_ends_its_own_request(llm, monkeypatch, method, kind):
    compile_grammar = type(llm._input_processor.grammars).compile

    def fail(*arguments):
        raise kind("broken")

    def compile_and_break(*arguments):
        grammar = compile_grammar(*arguments)
        monkeypatch.setattr(Grammar, method, fail)
        return grammar

    monkeypatch.setattr(type(llm._input_processor.grammars), "compile", compile_and_break)
    own = run_beside(llm, GOOD[1], SamplingParams(structured_outputs=StructuredOutputsParams(regex="(ab){20}")))
    assert (own.finish_reason, own.stop_reason) == ("error", f"The constraint failed: {kind.__name__}: broken")


edge_floats = st.sampled_from([5e-324, 1e-45, 1e-38, 1e-6, 1, 2, 3e38, 1e308]) | st.floats(0, 1)
edge_integers = st.sampled_from([0, 1, VOCABULARY_SIZE, 2**31, 2**32 + 1, 2**63 - 1, 2**63, 2**64, 10**30])
token_ids = st.lists(st.integers(0, VOCABULARY_SIZE - 1), min_size=1, max_size=3)
FIELDS = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], edge_floats),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], st.floats(-2, 2)),
    **dict.fromkeys(["top_k", "max_tokens", "min_tokens", "truncate_prompt_tokens"], edge_integers),
    **dict.fromkeys(["logprobs", "prompt_logprobs"], st.integers(0, 20)),
    **dict.fromkeys(["allowed_token_ids", "stop_token_ids"], token_ids),
    "seed": edge_integers | edge_integers.map(lambda value: -value),
    "logit_bias": st.dictionaries(st.integers(0, VOCABULARY_SIZE - 1), st.floats(), max_size=3),
    "n": st.integers(1, 3),
}


@settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
@pytest.mark.slow
def test_extreme_parameters_are_refused_or_run(llm, data):
    names = data.draw(st.lists(st.sampled_from(sorted(FIELDS)), min_size=1, max_size=4, unique=True))
    try:
        own = run_beside(llm, GOOD[1], SamplingParams(**{name: data.draw(FIELDS[name]) for name in names}))
    except InvalidRequestError:
        return
    assert own.finish_reason != "error" or "leave no token" in own.stop_reason
