"""Speculation against plain decoding. Lengths are forced, so that no test depends on a clock."""

import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.executor.speculation import speculator as processor
from octavo.lora.request import LoRARequest
from octavo.sampling_params import StructuredOutputsParams
from tests.support.app import served_in_process
from tests.support.peft_adapters import ATTENTION, save_adapter
from tests.support.same_answer import drafts_of_random_lengths
from tests.support.tiny_models import save_tiny_model

NGRAM = {"method": "ngram"}
_numbers = random.Random(0)
SHARED = _numbers.choices(range(3, 509), k=40)
FEW = list(range(70, 74))
OTHER_SIZES = {
    "other": {},
    "wider": {"vocab_size": 900},
    "narrower": {"vocab_size": 300, "max_position_embeddings": 64},
}


@pytest.fixture(autouse=True)
def drafts():
    with drafts_of_random_lengths() as seen:
        yield seen


def requests():
    """Random weights repeat themselves only when few tokens are allowed."""
    common = {"max_tokens": 40, "logprobs": 2, "seed": 5}
    few = {"allowed_token_ids": FEW, **common}
    params = [
        SamplingParams(temperature=0, ignore_eos=True, **common),
        SamplingParams(temperature=0, **few),
        SamplingParams(temperature=0.8, top_p=0.9, n=2, prompt_logprobs=1, **few),
        SamplingParams(temperature=0.5, frequency_penalty=0.4, presence_penalty=0.3, repetition_penalty=1.3, **few),
        SamplingParams(stop_token_ids=FEW[:1], min_tokens=17, **few),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="(ab|cd ){5,30}x"), **common),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="(qz){9}!(qz)+"), stop=["z!q"], **common),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="[qzj]+"), bad_words=["qq", "zj"], **common),
        SamplingParams(logits_processors=[lambda output, logits: logits.roll(len(output))], **few),
    ]
    return [{"prompt_token_ids": SHARED + FEW[: index % 4] * 3} for index in range(len(params))], params


def answers(llm):
    results = llm.generate(*requests(), use_tqdm=False)
    return results, [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with LLM(tiny_llama, backend="cpu", speculation=False) as llm:
        return answers(llm)[1]


@pytest.mark.parametrize("method", ["ngram", "itself", *OTHER_SIZES])
@pytest.mark.parametrize("is_crowded", [False, True])
@pytest.mark.slow
def test_answers_are_bitwise_the_same(tiny_llama, tmp_path, expected, drafts, method, is_crowded):
    config = NGRAM if method == "ngram" else {"model": tiny_llama}
    if method in OTHER_SIZES:
        config = {"model": save_tiny_model(tmp_path, seed=1, **OTHER_SIZES[method])}
    crowded = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 23} if is_crowded else {}
    with LLM(tiny_llama, backend="cpu", speculative_config=config, **crowded) as llm:
        for _ in ("cold", "warm"):
            results, found = answers(llm)
            assert found == expected
        assert any(result.metrics.num_preemptions for result in results) == is_crowded
    assert any(accepted < drafted for drafted, accepted in drafts) == (method != "itself")
    if method in ("ngram", "itself", "other"):
        assert any(accepted > 2 for _, accepted in drafts)


def test_draft_tokens_beside_blocks_that_a_window_frees(tmp_path, drafts):
    layer_types = ["sliding_attention", "full_attention"]
    model = save_tiny_model(tmp_path, "mistral", sliding_window=9, layer_types=layer_types)
    with LLM(model, backend="cpu", speculation=False) as llm:
        plain = answers(llm)[1]
    with LLM(model, backend="cpu", speculative_config=NGRAM, num_gpu_blocks_override=9) as llm:
        results, found = answers(llm)
    assert found == plain
    assert any(result.metrics.num_preemptions for result in results)
    assert any(accepted > 2 for _, accepted in drafts)


@pytest.mark.parametrize("budget", [19, 512])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_llama, drafts, budget):
    """So its cache is right after prefix hits, preemption, pauses, and blocks that have changed hands."""
    settings = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": budget}
    with LLM(tiny_llama, backend="cpu", speculative_config={"model": tiny_llama}, **settings) as llm:
        # The large model caches this prefix without the draft.
        llm.generate([SHARED], SamplingParams(max_tokens=1), use_tqdm=False)
        for start in (0, 0, 7):
            prompts = [SHARED[start:] + [9] * index for index in range(5)]
            params = [SamplingParams(temperature=index % 2, max_tokens=60, ignore_eos=True) for index in range(5)]
            results = llm.generate(prompts, params, use_tqdm=False)
            assert any(result.metrics.num_preemptions for result in results)
    assert len(drafts) > 100
    assert all(drafted == accepted for drafted, accepted in drafts)


def test_a_draft_model_probes_now_and_then_when_no_draft_seems_to_pay(tiny_llama, drafts, monkeypatch):
    monkeypatch.setattr(processor, "choose_lengths", lambda *_, **__: None)
    monkeypatch.setattr(processor.StepCosts, "estimate", lambda _, token_count: 1.0)
    with LLM(tiny_llama, speculative_config={"model": tiny_llama}) as llm:
        llm.generate([SHARED], SamplingParams(temperature=0, max_tokens=350, ignore_eos=True), use_tqdm=False)
    # A probe costs two steps, and gets a fiftieth of the time.
    assert len(drafts) == 3


@pytest.mark.parametrize("limit", [{"disable_by_batch_size": 1}, {"max_model_len": len(SHARED)}])
def test_limits_turn_speculation_off(tiny_llama, drafts, limit):
    with LLM(tiny_llama, speculative_config=NGRAM | limit) as llm:
        llm.generate([SHARED] * 2, SamplingParams(allowed_token_ids=FEW, max_tokens=30), use_tqdm=False)
    assert not drafts


def test_adapters(tiny_llama, tmp_path, drafts):
    adapter = LoRARequest("a", 1, save_adapter(tmp_path, tiny_llama, target_modules=ATTENTION))
    prompts, params = requests()
    adapters = [None if index % 2 else adapter for index in range(len(prompts))]
    found = []
    for config in (None, NGRAM, {"model": tiny_llama}):
        with LLM(
            tiny_llama, backend="cpu", enable_lora=True, speculation=bool(config), speculative_config=config
        ) as llm:
            results = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        found.append([result.outputs for result in results])
    assert found[0] == found[1] == found[2]
    assert any(accepted for _, accepted in drafts)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_ranks_speculate_by_default(tiny_llama, expected, drafts, split):
    with LLM(tiny_llama, backend="cpu", **{f"{split}_parallel_size": 2}) as llm:
        found = answers(llm)[1]
    tokens = [[[output.token_ids for output in outputs] for outputs, _ in each] for each in (found, expected)]
    assert tokens[0] == tokens[1]
    assert any(accepted for _, accepted in drafts)


def test_metrics_count_the_drafts(tiny_llama, drafts):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_llama, speculative_model="[ngram]", spec_tokens=3))
    try:
        with served_in_process(engine) as served:
            served.client.completions.create(
                model=tiny_llama, prompt=SHARED, max_tokens=80, temperature=0, extra_body={"allowed_token_ids": FEW}
            )
            text = served.client.get(f"{served.url}/metrics", cast_to=str)
    finally:
        engine.shutdown()
    found = {
        (sample.name.removeprefix("vllm:spec_decode_num_"), sample.labels.get("position")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if "spec_decode" in sample.name
    }
    assert found["accepted_tokens_total", None] > 0
    assert found == {
        ("drafts_total", None): sum(drafted > 0 for drafted, _ in drafts),
        ("draft_tokens_total", None): sum(drafted for drafted, _ in drafts),
        ("accepted_tokens_total", None): sum(accepted for _, accepted in drafts),
        **{("accepted_tokens_per_pos_total", str(n)): sum(accepted > n for _, accepted in drafts) for n in range(3)},
    }
