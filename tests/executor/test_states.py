"""Tiny models with recurrent states, through the whole engine."""

import random
from contextlib import closing

import pytest

from octavo import LLM, EngineArgs, SamplingParams
from octavo.engine.startup import start_engine
from tests.support.logits import random_token_ids
from tests.support.same_answer import answers, assert_same_answer_with_drafts, drafts_of_random_lengths
from tests.support.tiny_models import save_family


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("qwen"), "qwen3_5_text")


def mix_requests(inputs, engine, seed):
    """Adds, continues and aborts requests at random. Gives each one's prompt, parameters and last output."""
    rng = random.Random(seed)
    prefixes, asked, outputs = [random_token_ids(70, seed=number) for number in range(2)], {}, {}
    while len(asked) < 30 or engine.has_work:
        event = rng.random()
        if event < 0.08 and len(asked) < 30:
            prompt = rng.choice(prefixes)[:190] + rng.choices(range(3, 509), k=rng.randint(1, 50))
            params = SamplingParams(
                seed=len(asked), max_tokens=rng.randint(1, 70), allowed_token_ids=[7, 8], logprobs=1
            )
            asked[name := str(len(asked))] = (prompt, params)
            engine.add_request(inputs.from_prompt(prompt, params, name))
        elif event < 0.1 and asked and (aborted := engine.abort_request(rng.choice(list(asked)[-4:]))):
            outputs[aborted.request_id] = aborted
        for output in engine.step():
            outputs[output.request_id] = output
            if output.finished:
                prefixes.append([*output.prompt_token_ids, *output.outputs[0].token_ids])
    return [(*asked[name], output) for name, output in outputs.items()]


@pytest.mark.parametrize(
    ("model_type", "speculation"),
    [
        ("qwen3_5_text", None),
        pytest.param("qwen3_5_text", {"method": "ngram"}, marks=pytest.mark.slow),
        pytest.param("lfm3", None, marks=pytest.mark.slow),
    ],
)
def test_pressure_aborts_and_preemption_leak_nothing_and_change_no_answer(tmp_path, model_type, speculation):
    model, small = save_family(tmp_path, model_type), {"num_gpu_blocks_override": 21, "max_num_batched_tokens": 50}
    drafting = {"speculation": bool(speculation), "speculative_config": speculation}
    inputs, engine = start_engine(EngineArgs(model, backend="cpu", **drafting, **small))
    with drafts_of_random_lengths(), closing(engine):
        requests = mix_requests(inputs, engine, seed=0)
        [core] = engine._cores
        stats = core.scheduler.stats()
        for pool in core.scheduler.cache.pools:
            assert sorted(pool.allocate(pool.block_count)) == list(range(pool.block_count))
    assert stats.preemption_count and stats.prefix_hit_count and stats.prefix_recomputed_count
    assert {output.outputs[0].finish_reason for *_, output in requests} == {"length", "abort"}
    prompts, params, outputs = zip(*requests, strict=True)
    with LLM(model, backend="cpu", enable_prefix_caching=False, speculation=False) as llm:
        for output, expected in zip(outputs, answers(llm, list(prompts), list(params))[0], strict=True):
            found = output.outputs[0].logprobs or []
            assert found == expected.outputs[0].logprobs[: len(found)]


@pytest.mark.slow
def test_a_draft_model_with_or_without_state(qwen, tiny_llama):
    assert_same_answer_with_drafts(qwen, {"model": tiny_llama})
    assert_same_answer_with_drafts(tiny_llama, {"model": qwen})


def test_a_model_with_state_that_drafts_for_itself_is_always_right(qwen):
    # More sequences than the draft model has states for, and steps shorter than what it must read.
    prompts = [random_token_ids(30 + seed, seed=seed) for seed in range(10)]
    params = [SamplingParams(seed=seed, max_tokens=10 + 2 * seed, logprobs=0, ignore_eos=True) for seed in range(10)]
    settings = {"speculative_config": {"model": qwen}, "max_num_batched_tokens": 29}
    with drafts_of_random_lengths() as drafts, LLM(qwen, backend="cpu", **settings) as llm:
        answers(llm, prompts, params)
    assert len(drafts) > 20 and all(drafted == accepted for drafted, accepted in drafts)


def test_embeddings_do_not_depend_on_chunks_or_hits(qwen):
    prompts = [{"prompt_token_ids": [*random_token_ids(150), token]} for token in (5, 6)]

    def embed(**arguments):
        with LLM(qwen, runner="pooling", backend="cpu", **arguments) as llm:
            return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)]

    first, second = embed(enable_prefix_caching=False)
    assert [first, second] == embed(max_num_batched_tokens=40) and first != second


@pytest.mark.slow
def test_a_pipeline_whose_first_stage_has_no_keys(qwen, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,2")
    assert_same_answer_with_drafts(qwen, pipeline_parallel_size=2)


@pytest.mark.slow
def test_tensor_ranks_with_unequal_states(qwen):
    prompts, params = [random_token_ids(150)] * 2, SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    found = []
    for size in (1, 2):
        with LLM(qwen, backend="cpu", tensor_parallel_size=size) as llm:
            results = answers(llm, prompts, params)[0]
        assert results[1].num_cached_tokens == 128
        found.append([result.outputs[0].cumulative_logprob for result in results])
    assert found[0] == pytest.approx(found[1], abs=1e-4)
