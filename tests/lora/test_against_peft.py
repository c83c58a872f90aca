import asyncio
import shutil
import threading

import pytest
import torch
from transformers import AutoModelForImageTextToText

from octavo import LLM, AsyncLLM, EngineArgs, LLMEngine, SamplingParams
from octavo.checkpoints.adapter_files import AdapterFiles
from octavo.engine import lora_store as store
from octavo.errors import InvalidRequestError
from octavo.lora.request import LoRARequest
from octavo.sampling_params import BeamSearchParams
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.logits import random_token_ids, transformers_logprobs
from tests.support.peft_adapters import ATTENTION, SCORED, assert_matches, load_base, peft_model, save_adapter
from tests.support.tiny_models import cycle_value_heads, save_family, save_tiny_model, save_whole_model, tiny_tokenizer

# Without prompt logprobs, which the prefix cache cannot serve.
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
PROMPT = random_token_ids(40)


def check_mixed_batch(llm, adapters, oracles):
    names = [*oracles, *reversed(oracles)]
    prompts = [random_token_ids(20 + 7 * index, seed=index) for index in range(len(names))]
    requests = [adapters.get(name) for name in names]
    outputs = llm.generate(prompts, SCORED, lora_request=requests, use_tqdm=False)
    assert [output.lora_request for output in outputs] == requests
    for name, output in zip(names, outputs, strict=True):
        assert_matches(output, oracles[name])
        with pytest.raises(AssertionError):
            assert_matches(output, oracles[None if name else "plain"], tolerance=0.05)


def test_a_mixed_batch_with_more_adapters_than_slots(llm, adapters, oracles):
    check_mixed_batch(llm, adapters, oracles)


@pytest.mark.parametrize("settings", [{"backend": "reference"}, {"tensor_parallel_size": 2}], ids=str)
@pytest.mark.slow
def test_a_mixed_batch(tiny_llama, adapters, oracles, settings):
    with LLM(tiny_llama, enable_lora=True, device="cpu", **settings) as llm:
        check_mixed_batch(llm, adapters, oracles)


def check_one(model, adapter, oracle, **settings):
    with LLM(model, enable_lora=True, num_threads=1, **settings) as llm:
        (output,) = llm.generate(PROMPT, SCORED, lora_request=LoRARequest("a", 1, adapter), use_tqdm=False)
    assert_matches(output, oracle)


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("phi3", {}, {}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
        ("qwen3", {"head_dim": 32}, {}),
        ("mixtral", {"num_local_experts": 3}, {"target_modules": ATTENTION}),
    ],
)
def test_other_families(tmp_path, family, sizes, settings):
    base = save_tiny_model(tmp_path / "base", family, **sizes)
    adapter = save_adapter(tmp_path / "adapter", base, **settings)
    check_one(base, adapter, peft_model(base, adapter))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_moe_text", r".*(attn\.\w*proj\w*|shared_expert_gate|shared_expert\.\w+_proj)"),
        ("qwen3_next", r".*attn\.\w*proj\w*"),
        ("gemma4_text", r".*layers.*(proj|gate|projection)"),
        ("gemma4_unified_text", "all-linear"),
        ("lfm3", "all-linear"),
        ("gpt_oss", ATTENTION),
    ],
)
@pytest.mark.slow
def test_gated_recurrent_and_shared_layers(tmp_path, family, targets):
    base = save_family(tmp_path / "base", family)
    model = load_base(base)
    # PEFT puts the adapter into `model`.
    check_one(base, save_adapter(tmp_path / "adapter", model, target_modules=targets), model)


def test_a_base_whose_value_heads_are_in_another_order_than_the_adapters(tmp_path):
    base = save_family(tmp_path / "base", "qwen3_5_text")
    model, kernel = load_base(base), save_adapter(tmp_path / "kernel", base, target_modules=["conv1d"], r=192)
    adapter = save_adapter(tmp_path / "adapter", model)
    cycle_value_heads(base)
    check_one(base, adapter, model)
    with pytest.raises(InvalidRequestError, match="a convolution's kernel"):
        check_one(base, kernel, model)


@pytest.mark.slow
def test_an_adapter_of_a_whole_model_on_its_decoder_alone(tmp_path):
    whole = save_whole_model(tmp_path / "whole", "mistral3")
    base = save_family(tmp_path / "base", "ministral3", tie_word_embeddings=True)
    whole.model.language_model.load_state_dict(load_base(base).model.state_dict())
    check_one(base, save_adapter(tmp_path / "adapter", whole, target_modules=r".*language_model.*_proj"), whole)


@pytest.mark.parametrize("kind", ["qwen2_vl", "idefics3"])
def test_the_decoder_of_a_vision_model_and_not_its_tower(tmp_path, tiny_vision_model, kind):
    base = tiny_vision_model(kind)
    targets = r".*(language|text)_model.*_proj"
    adapter = save_adapter(tmp_path / "text", load_base(base, AutoModelForImageTextToText), target_modules=targets)
    whole = save_adapter(tmp_path / "whole", load_base(base, AutoModelForImageTextToText), target_modules=["fc1"])
    with LLM(base, enable_lora=True, num_threads=1) as llm:
        (output,) = llm.generate(PROMPT, SCORED, lora_request=LoRARequest("a", 1, adapter), use_tqdm=False)
        with pytest.raises(InvalidRequestError, match="vision tower"):
            llm.generate(PROMPT, lora_request=LoRARequest("b", 2, whole))
    assert_matches(output, peft_model(load_base(base, AutoModelForImageTextToText), adapter))


def test_a_quantised_gguf_base_whose_rows_are_stored_in_another_order(tmp_path):
    base = save_gguf(tmp_path / "model.gguf", tiny_model(), "Q4_0", tokenizer=tiny_tokenizer())
    adapter = save_adapter(tmp_path / "adapter", base)
    # PEFT has put the adapter into `base`.
    check_one(tmp_path / "model.gguf", adapter, base, backend="reference", kv_cache_dtype="float32")


@pytest.mark.parametrize("tick", [0, store._TICK_NANOSECONDS], ids=["old files", "fresh files"])
def test_the_cache_is_not_shared_between_adapters(llm, tiny_llama, tmp_path, monkeypatch, tick):
    monkeypatch.setattr(store, "_TICK_NANOSECONDS", tick)
    if tick:
        # A file system with so coarse a clock that the rewrite leaves no trace.
        stamps = {"file": (store.time.time_ns() + 10**9,)}
        monkeypatch.setattr(AdapterFiles, "stamps", lambda self: stamps)
    prompt = random_token_ids(300)

    def save(name, seed):
        return LoRARequest(name, 1, save_adapter(tmp_path / name, tiny_llama, seed, target_modules=ATTENTION))

    def run(request):
        (output,) = llm.generate(prompt, GREEDY, lora_request=request, use_tqdm=False)
        return output

    def check(request):
        first, again = run(request), run(request)
        assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 288)
        assert first.outputs == again.outputs
        assert_matches(first, peft_model(tiny_llama, request and request.path))
        return first.outputs

    llm.reset_prefix_cache()
    a, b = save("a", 1), save("b", 2)
    warm = [check(request) for request in (a, b, None)]
    renamed = LoRARequest("other", 9, shutil.copytree(a.path, tmp_path / "copy"))
    assert run(renamed).num_cached_tokens == 288
    assert save("a", 3) == a
    warm.append(check(a))
    for request, outputs in zip((renamed, b, None, a), warm, strict=True):
        llm.reset_prefix_cache()
        assert run(request).outputs == outputs


def test_chat_stream_and_beam_search(llm, adapters, oracles):
    request, oracle = adapters["plain"], oracles["plain"]
    conversation = [{"role": "user", "content": "Hello"}]
    (output,) = llm.chat(conversation, GREEDY, False, request)
    assert_matches(output, oracle)
    parts = list(llm.stream(conversation, GREEDY, lora_request=request))
    assert [token for part in parts for token in part.outputs[0].token_ids] == output.outputs[0].token_ids
    assert {part.lora_request for part in parts} == {request}
    searches = llm.beam_search([PROMPT] * 2, BeamSearchParams(2, 3, ignore_eos=True), [request, None])
    for search, model in zip(searches, (oracle, oracles[None]), strict=True):
        for beam in search.sequences:
            expected = transformers_logprobs(model, beam.tokens)[-4:-1][torch.arange(3), beam.tokens[-3:]].sum()
            assert beam.cum_logprob == pytest.approx(float(expected), abs=1e-4)


def test_the_stepped_engine(tiny_llama, adapters, oracles):
    engine = LLMEngine.from_engine_args(EngineArgs(tiny_llama, enable_lora=True, num_threads=1))
    for name in ("plain", "patterned"):
        engine.add_request(name, PROMPT, GREEDY, lora_request=adapters[name])
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    engine.shutdown()
    for name in ("plain", "patterned"):
        assert_matches(outputs[name], oracles[name])


def test_other_requests_run_while_an_adapter_is_read(tiny_llama, adapters, oracles, monkeypatch):
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama, enable_lora=True, num_threads=1))
    may_read, read = threading.Event(), AdapterFiles.read_tensors

    def read_slowly(files):
        assert str(files.folder) != adapters["plain"].path or may_read.wait(60)
        return read(files)

    async def run(name):
        return [output async for output in engine.generate(PROMPT, GREEDY, str(name), adapters.get(name))][-1]

    async def run_all():
        slow = asyncio.create_task(run("plain"))
        others = await asyncio.gather(run(None), run("attention"))
        assert not slow.done()
        may_read.set()
        return [*others, await slow]

    monkeypatch.setattr(AdapterFiles, "read_tensors", read_slowly)
    outputs = asyncio.run(run_all())
    engine.shutdown()
    for name, output in zip((None, "attention", "plain"), outputs, strict=True):
        assert_matches(output, oracles[name])
