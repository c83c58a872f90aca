"""Adapters on the embeddings and on lm_head, with the copies of those that PEFT saves beside them."""

import copy

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from octavo import LLM, SamplingParams
from octavo.errors import CheckpointError
from octavo.lora.request import LoRARequest
from octavo.models.embedding_updates import EmbeddingUpdates
from tests.lora.test_against_peft import PROMPT, check_mixed_batch, check_one
from tests.lora.test_reading import assert_refused, digest, make_store
from tests.support import same_answer
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.logits import assert_matches_transformers
from tests.support.low_rank import give_adapters
from tests.support.peft_adapters import (
    SCORED,
    VOCABULARY,
    assert_matches,
    load_base,
    peft_model,
    save_adapter,
    save_vocabulary_adapter,
)
from tests.support.tiny_models import VOCABULARY_SIZE, save_family, save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = {
    "plain": {"target_modules": ["q_proj"]},
    "embeddings": {"target_modules": ["embed_tokens"], "r": 16, "use_rslora": True},
    "head": {"target_modules": ["lm_head"], "safe": False},
    "both": {"target_modules": [*VOCABULARY, "up_proj"], "rank_pattern": {"lm_head": 7, "embed_tokens": 3}},
}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    return {
        name: LoRARequest(name, seed, save_vocabulary_adapter(tmp_path_factory.mktemp(name), tiny_llama, seed, **own))
        for seed, (name, own) in enumerate(KINDS.items(), 1)
    }


@pytest.fixture(scope="module")
def oracles(tiny_llama, adapters):
    return {name: peft_model(tiny_llama, name and adapters[name].path) for name in (None, *adapters)}


def test_a_mixed_batch_with_more_adapters_than_slots(llm, adapters, oracles):
    """Its prompts are scored in several slices, and slots change hands between the kinds."""
    check_mixed_batch(llm, adapters, oracles)


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "reference"},
        {"enforce_eager": True, "max_num_batched_tokens": 29},
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mixed_batch(tiny_llama, adapters, oracles, settings):
    with LLM(tiny_llama, enable_lora=True, device="cpu", num_threads=1, **settings) as llm:
        check_mixed_batch(llm, adapters, oracles)


def test_other_requests_run_no_product_for_the_embeddings(llm, adapters, monkeypatch):
    compute, results = EmbeddingUpdates.compute, []
    monkeypatch.setattr(EmbeddingUpdates, "compute", lambda *given: results.append(compute(*given)) or results[-1])
    for name in ("embeddings", "plain", "head", None):
        results.clear()
        llm.generate(PROMPT, SCORED, lora_request=adapters.get(name), use_tqdm=False)
        assert {result is not None for result in results} == {name == "embeddings"}


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}, {"ensure_weight_tying": True}),
        ("gemma2", {"head_dim": 16}, {}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, {}),
        ("gpt2", {}, {"target_modules": ["wte", "lm_head"]}),
    ],
)
def test_tied_and_scaled_embeddings(tmp_path, caplog, family, sizes, settings):
    base = save_tiny_model(tmp_path / "base", family, **sizes)
    adapter = save_vocabulary_adapter(tmp_path / "adapter", base, **settings)
    oracle = peft_model(base, adapter)
    check_one(base, adapter, oracle)
    with LLM(adapter, num_threads=1) as llm:
        assert_matches(llm.generate(PROMPT, SCORED, use_tqdm=False)[0], oracle)
    assert "does not know" not in caplog.text


@pytest.mark.slow
def test_per_layer_inputs_read_the_changed_embeddings(tmp_path):
    base = save_family(tmp_path / "base", "gemma4_text")
    model = load_base(base)
    check_one(base, save_vocabulary_adapter(tmp_path / "adapter", model), model)


def test_an_image_takes_the_place_of_its_tokens_updates(tmp_path, tiny_vision_model):
    """Merged into the weights, the adapter cannot reach an image's rows."""
    base = tiny_vision_model("qwen2_vl")
    model = load_base(base, AutoModelForImageTextToText)
    adapter = save_vocabulary_adapter(tmp_path, model)
    image = {"type": "image_pil", "image_pil": Image.linear_gradient("L").resize((56, 56)).convert("RGB")}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]
    params, request = (
        SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0),
        LoRARequest("a", 1, adapter),
    )
    with LLM(base, enable_lora=True, num_threads=1) as llm:
        assert_matches(llm.generate(PROMPT, SCORED, lora_request=request, use_tqdm=False)[0], model)
        [found] = llm.chat(messages, params, False, request)[0].outputs
    with LLM(adapter, num_threads=1) as llm:
        [merged] = llm.chat(messages, params, False)[0].outputs
    assert found.token_ids == merged.token_ids
    assert found.cumulative_logprob == pytest.approx(merged.cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize("target", VOCABULARY)
def test_as_the_model_one_of_a_tied_pair_changes_alone(tmp_path, target):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = save_vocabulary_adapter(tmp_path / "adapter", base, target_modules=[target])
    assert_matches_transformers(adapter, length=30, expected_model=peft_model(base, adapter))


@pytest.mark.slow
def test_as_the_model_on_ranks(tmp_path):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = save_vocabulary_adapter(tmp_path / "adapter", base)
    with LLM(adapter, tensor_parallel_size=2) as llm:
        assert_matches(llm.generate(PROMPT, SCORED, use_tqdm=False)[0], peft_model(base, adapter))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_answer(tiny_llama, adapters, monkeypatch, dtype):
    store = make_store(tiny_llama)
    # The prompt that is checked has 250 tokens, and so takes the third.
    names = (None, "embeddings", "both", "head")
    choices = [name and store.load(adapters[name]).adapter for name in names]

    def start(*arguments, **settings):
        return give_adapters(LLM(*arguments, **settings), lambda prompt: choices[len(prompt) % 4])

    monkeypatch.setattr(same_answer, "LLM", start)
    same_answer.assert_same_answer(tiny_llama, dtype=dtype, enable_lora=True, max_loras=2)


def test_drafts_and_other_requests_adapters_change_no_answer(tiny_llama, llm, adapters):
    # Random weights repeat themselves only when few tokens are allowed.
    params = SamplingParams(temperature=2, seed=3, allowed_token_ids=[70, 71], max_tokens=30, logprobs=2)
    requests = [None, *adapters.values()]
    alone = [llm.generate(PROMPT, params, lora_request=request, use_tqdm=False)[0].outputs for request in requests]
    with (
        same_answer.drafts_of_random_lengths() as drafts,
        LLM(tiny_llama, enable_lora=True, num_threads=1, speculative_config={"method": "ngram"}) as drafting,
    ):
        results = drafting.generate([PROMPT] * len(requests), params, lora_request=requests, use_tqdm=False)
    for [expected], result in zip(alone, results, strict=True):
        assert (result.outputs[0].token_ids, result.outputs[0].logprobs) == (expected.token_ids, expected.logprobs)
    assert any(0 < accepted < drafted for drafted, accepted in drafts)


@pytest.mark.parametrize(("module", "target"), [("lm_head", "lm_head"), ("model.embed_tokens", "q_proj")])
def test_a_copy_that_differs_from_the_base(tiny_llama, tmp_path, module, target):
    model = load_base(tiny_llama)
    model.get_submodule(module).weight.data[-1, -1] *= 1.001
    adapter = save_adapter(tmp_path, model, copies=True, target_modules=[target])
    assert_refused(make_store(tiny_llama), adapter, f"{module}.*differs from the model's.*merge_and_unload")
    with pytest.raises(CheckpointError, match="differs from the model's"):
        LLM(adapter)


@pytest.mark.parametrize(("stored", "trained"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_copy_may_have_another_type_than_the_base(tiny_llama, tmp_path, stored, trained):
    store = make_store(save_tiny_model(tmp_path / "base", dtype=stored))
    with_copies, without = (
        save_adapter(
            tmp_path / str(copies), load_base(tiny_llama).to(trained), copies=copies, target_modules=VOCABULARY
        )
        for copies in (True, False)
    )
    assert digest(store, with_copies) == digest(store, without)


def test_quantised_embeddings_take_an_adapter_but_no_copy(tmp_path):
    path = tmp_path / "model.gguf"
    base = save_gguf(path, tiny_model(), "Q8_0", tokenizer=tiny_tokenizer())
    adapter = save_adapter(tmp_path / "copies", copy.deepcopy(base), copies=True, target_modules=VOCABULARY)
    assert_refused(make_store(str(path)), adapter, "quantised.*save_embedding_layers=False")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=VOCABULARY)
    check_one(path, adapter, base, backend="reference", kv_cache_dtype="float32")


@pytest.mark.parametrize(
    ("target", "extra", "change"),
    [("embed_tokens", 3, "grown"), ("lm_head", 3, "grown"), ("q_proj", 3, "grown"), ("q_proj", -3, "shrunk")],
)
def test_another_vocabulary_is_refused_by_name(tiny_llama, tmp_path, target, extra, change):
    model = load_base(tiny_llama)
    model.resize_token_embeddings(VOCABULARY_SIZE + extra, mean_resizing=False)
    adapter = save_adapter(tmp_path, model, copies="auto", target_modules=[target])
    assert_refused(make_store(tiny_llama), adapter, f"{VOCABULARY_SIZE + extra} tokens.*a {change} vocabulary")


def test_fully_trained_modules_and_positions_are_refused_by_name(tiny_llama, tmp_path):
    adapter = save_vocabulary_adapter(
        tmp_path / "full", tiny_llama, target_modules=["q_proj"], modules_to_save=VOCABULARY
    )
    assert_refused(make_store(tiny_llama), adapter, "modules_to_save")
    base = save_tiny_model(tmp_path / "gpt2", "gpt2")
    assert_refused(make_store(base), save_adapter(tmp_path / "wpe", base, target_modules=["wpe"]), "of positions")
