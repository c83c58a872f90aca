"""When an engine speculates unasked, and what it may draft from."""

import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from octavo import AsyncEngineArgs, AsyncLLM, EngineArgs, SamplingParams
from octavo.engine.startup import start_engine
from octavo.errors import ConfigurationError
from octavo.executor.loading.plan import plan_model
from octavo.executor.speculation import replies, speculator
from octavo.executor.speculation.fitting import fit_speculation
from octavo.executor.speculation.ngrams import NgramFinder, NgramProposer
from tests.support.app import served_in_process
from tests.support.same_answer import drafts_of_random_lengths
from tests.support.tiny_models import save_family


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ({}, True),
        ({"enable_lora": True, "enforce_eager": True, "tensor_parallel_size": 2}, True),
        ({"speculation": False}, False),
        ({"backend": "reference"}, False),
        ({"backend": "reference", "speculation": True}, True),
        ({"model_impl": "transformers"}, False),
        ({"runner": "pooling"}, False),
        ({"distributed_executor_backend": "ray"}, False),
    ],
)
def test_the_default_covers_native_generators_on_cpu(tiny_llama, settings, is_on):
    plan = plan_model(EngineArgs(tiny_llama, **{"backend": "cpu", **settings}))
    assert (plan.speculation is not None) == is_on


def test_settings_that_contradict_are_refused(tiny_llama):
    with pytest.raises(ConfigurationError, match="--no-speculation turns off"):
        EngineArgs(tiny_llama, speculation=False, speculative_model="[ngram]")
    with pytest.raises(ConfigurationError, match="--speculation is for models that generate"):
        plan_model(EngineArgs(tiny_llama, speculation=True, runner="pooling"))


def test_room_for_drafts_costs_few_states_and_no_start(tmp_path):
    model = save_family(tmp_path, "qwen3_5_text")

    def start(**settings):
        inputs, engine = start_engine(EngineArgs(model, backend="cpu", num_threads=1, max_model_len=256, **settings))
        engine.close()
        return inputs.config

    plain, default = (start(kv_cache_memory_bytes=2**24, speculation=choice) for choice in (False, None))
    slots = [config.cache_layout.count_slots(config.block_count) for config in (plain, default)]
    assert default.speculation is not None and slots[1] >= 0.85 * slots[0]

    with pytest.raises(ConfigurationError, match="too few for one sequence") as refusal:
        start(kv_cache_memory_bytes=1, speculation=False)
    least = int(str(refusal.value).split(" bytes")[0].split()[-1].replace(",", ""))
    assert start(kv_cache_memory_bytes=least).speculation is None
    with pytest.raises(ConfigurationError, match="too few for one sequence"):
        start(kv_cache_memory_bytes=least, speculation=True)
    # With no length given, the same memory would start, and hold a shorter sequence.
    plan = plan_model(EngineArgs(model, backend="cpu", kv_cache_memory_bytes=least))
    assert plan.speculation is not None and fit_speculation(plan).speculation is None


def test_earlier_replies_serve_only_the_same_salt_and_key(tiny_llama):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_llama, backend="cpu", num_threads=1))
    # The reply is random, so it offers itself no draft that is right.
    sampling = {"seed": 1, "temperature": 2, "max_tokens": 40}

    def count_accepted(key, salt):
        drafts.clear()
        extra = {"cache_salt": salt, "ignore_eos": True}
        client = served.client.with_options(api_key=key)
        reply = client.completions.create(model=tiny_llama, prompt=[7], extra_body=extra, **sampling)
        texts.add(reply.choices[0].text)
        return sum(accepted for _, accepted in drafts)

    texts = set()
    try:
        with drafts_of_random_lengths() as drafts, served_in_process(engine, api_key=["a", "b"]) as served:
            strangers = [("a", None), ("a", None), ("a", "x"), ("a", "y"), ("b", "x"), ("a", None)]
            assert [count_accepted(key, salt) for key, salt in strangers] == [0] * len(strangers)
            assert count_accepted("a", "x") > 20
            engine._thread.reset_prefix_cache()
            assert count_accepted("a", "x") == 0
    finally:
        engine.shutdown()
    assert len(texts) == 1


def test_a_sequence_leaves_no_trace_in_the_chances_of_another():
    def follow(proposer, sequence_id, tokens):
        chunk = SimpleNamespace(sequence_id=sequence_id, draft_scope=b"%d" % sequence_id)
        sampler, chances = SimpleNamespace(prompt_token_ids=[1, 2], output_token_ids=[]), []
        for token in tokens:
            sampler.output_token_ids.append(token)
            proposer.follow(chunk, sampler)
            chances.append(proposer.assess(chunk, sampler, 8).chances)
        proposer.release(sequence_id)
        return chances

    tokens, used = random.Random(0).choices(range(4), k=60), NgramProposer(1, 4)
    follow(used, 0, tokens * 3)
    assert follow(used, 1, tokens) == follow(NgramProposer(1, 4), 1, tokens)


def test_earlier_replies_are_bounded_in_size_and_age():
    now = 0.0
    kept = replies.EarlierReplies(lambda: now)
    for letter in "abc":
        kept.add(b"one", letter * 15_000)
    assert kept.read(b"one") == "b" * 15_000 + "c" * 15_000
    for number in range(100):
        kept.add(b"%d" % number, "x" * 50_000)
    assert kept.token_count == 2**21 and not kept.read(b"one") and len(kept.read(b"99")) == 32_768
    now = 3600.0
    assert not kept.read(b"99")
    kept.add(b"late", "x")
    assert kept.token_count == 1


def run_to_end(engine, request):
    engine.add_request(request)
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    return outputs[-1].outputs[0]


@pytest.mark.parametrize("reason", ["no draft pays", "too many sequences"])
def test_a_reply_that_has_no_drafts_is_kept_without_a_search(tiny_llama, monkeypatch, reason):
    config = {"method": "ngram", "disable_by_batch_size": 1 if reason == "too many sequences" else None}
    inputs, engine = start_engine(EngineArgs(tiny_llama, backend="cpu", num_threads=1, speculative_config=config))
    prompt, searches = {"prompt_token_ids": [7], "cache_salt": "x"}, []
    sampling = {"seed": 1, "temperature": 2, "max_tokens": 40, "ignore_eos": True}
    with drafts_of_random_lengths() as drafts, closing(engine):
        with monkeypatch.context() as patch:
            patch.setattr(speculator, "can_pay", lambda *_, **__: reason != "no draft pays")
            patch.setattr(NgramFinder, "_search", lambda finder: searches.append(finder))
            run_to_end(engine, inputs.from_prompt(prompt, SamplingParams(n=2, **sampling), "a"))
        assert not searches
        run_to_end(engine, inputs.from_prompt(prompt, SamplingParams(**sampling), "b"))
    assert sum(accepted for _, accepted in drafts) > 20


def test_drafts_stop_at_a_token_outside_the_vocabulary_and_at_slow_masks(tiny_llama, monkeypatch):
    inputs, engine = start_engine(EngineArgs(tiny_llama, backend="cpu", num_threads=1))
    params = SamplingParams(temperature=0, allowed_token_ids=[70], max_tokens=30)
    monkeypatch.setattr(NgramProposer, "propose", lambda _, candidates: [[70, 70, 10**6]] * len(candidates))
    with drafts_of_random_lengths() as drafts, closing(engine):
        assert run_to_end(engine, inputs.from_prompt([70], params, "a")).token_ids == [70] * 30
        assert max(drafts) == (2, 2)
        drafts.clear()
        monkeypatch.setattr(speculator, "_MASK_SECONDS", 0)
        assert run_to_end(engine, inputs.from_prompt([70], params, "b")).token_ids == [70] * 30
        assert max(drafts) == (0, 0)
