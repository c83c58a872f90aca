"""Calls as scripts for vLLM 0.5 to 0.32 make them."""

import asyncio
import pickle

import pytest

from octavo import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams
from octavo.errors import EngineDeadError
from octavo.lora.request import LoRARequest
from octavo.v1.metrics.reader import Counter

GREEDY = SamplingParams(temperature=0, max_tokens=5)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, tiny_llama, "auto", False, True, 1, "float32", swap_space=4, max_model_len=128) as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_positional_arguments_of_each_version(monkeypatch):
    def stop(arguments, chat_template):
        raise LookupError(arguments)

    monkeypatch.setattr("octavo.entrypoints.llm.start_engine", stop)
    for path in ((), ("",)):
        with pytest.raises(LookupError) as caught:
            LLM("m", "t", "auto", False, True, *path, 1, "half", "fp8", "v1", "v2", 7)
        expected = {"dtype": "half", "quantization": "fp8", "revision": "v1", "tokenizer_revision": "v2", "seed": 7}
        assert caught.value.args[0] == EngineArgs("m", tokenizer="t", trust_remote_code=True, **expected)
    with pytest.raises(ValueError, match="tokenizer is given twice"):
        LLM("m", "t", tokenizer="u")


def test_prompt_token_ids(llm):
    batch = [[5, 6, 7], [8, 9]]
    expected = tokens(llm.generate([{"prompt_token_ids": ids} for ids in batch], GREEDY))
    assert tokens(llm.generate(prompt_token_ids=batch, sampling_params=GREEDY)) == expected
    (result,) = llm.generate("label", GREEDY, batch[0], False)
    assert (result.prompt, result.outputs[0].token_ids) == ("label", expected[0])
    with pytest.raises(ValueError, match="1 prompts but 2 prompt_token_ids"):
        llm.generate(["a"], prompt_token_ids=batch)


def test_guided_options_request(llm):
    params = SamplingParams(max_tokens=20)
    (result,) = llm.generate("a", params, guided_options_request={"guided_choice": ["yes", "no"], "guided_json": None})
    assert result.outputs[0].text in ("yes", "no")
    assert params.structured_outputs is None
    with pytest.raises(ValueError, match="Did you mean guided_regex"):
        llm.generate("a", guided_options_request={"guided_regexp": "a"})


def test_tokenization_kwargs(llm):
    text = "one two three four five"
    whole = llm.get_tokenizer().encode(text)

    def kept(**values):
        return llm.generate(text, GREEDY, tokenization_kwargs=values)[0].prompt_token_ids

    assert kept(truncate_prompt_tokens=3) == kept(truncation=True, max_length=3) == whole[-3:]
    assert kept(max_length=3, truncation_side="right") == whole[:3]
    assert kept(max_length=3, truncation=False) == whole
    with pytest.raises(ValueError, match="padding"):
        kept(padding=True)


def test_content_format_at_chat_time(llm):
    def prompt(content_format):
        options = {"chat_template": "{{ messages[0].content is string }}", "use_tqdm": False}
        messages = [{"role": "user", "content": "a"}]
        return llm.chat(messages, GREEDY, chat_template_content_format=content_format, **options)[0].prompt

    assert (prompt("string"), prompt("openai")) == ("True", "False")


def test_priority_decides_the_order(tiny_llama):
    with LLM.from_engine_args(EngineArgs(tiny_llama, scheduling_policy="priority", max_num_seqs=1)) as llm:
        results = llm.generate(["a", "b", "c"], GREEDY, priority=[5, -1, 2])
    assert [result.prompt for result in sorted(results, key=lambda r: r.metrics.first_token_ts)] == ["b", "c", "a"]


def test_an_adapter_needs_enable_lora(llm):
    with pytest.raises(ValueError, match="enable_lora=True"):
        llm.generate("a", lora_request=LoRARequest("sql", 1, "path"))


def test_settings_and_metrics_can_be_read(llm):
    engine = llm.llm_engine
    assert engine.get_model_config().max_model_len == engine.vllm_config.scheduler_config.max_model_len == 128
    assert (engine.model_config.hf_config.hidden_size, engine.cache_config.block_size) == (72, 16)

    def hits():
        (metric,) = (metric for metric in llm.get_metrics() if metric.name == "vllm:prefix_cache_hits")
        assert isinstance(metric, Counter)
        return metric.value

    llm.generate([11] * 40, GREEDY)
    before = hits()
    llm.generate([11] * 40, GREEDY)
    assert hits() - before == 32


def test_an_engine_driven_step_by_step(llm, tiny_llama):
    engine = LLMEngine.from_engine_args(EngineArgs(model=tiny_llama))
    engine.add_request("0", "one", GREEDY)
    engine.add_request(request_id="1", inputs="two", params=GREEDY)
    engine.add_request("2", "three", GREEDY)
    with pytest.raises(ValueError, match="still running"):
        engine.add_request("2", "three", GREEDY)
    engine.step()
    engine.abort_request(["2", "unknown"])
    assert engine.get_num_unfinished_requests() == 2
    finished = []
    while engine.has_unfinished_requests():
        finished += [output for output in engine.step() if output.finished]
    assert tokens(finished) == tokens(llm.generate(["one", "two"], GREEDY))
    assert engine.step() == engine.step() == []
    engine.shutdown()
    with pytest.raises(EngineDeadError):
        engine.step()


def test_the_asynchronous_engine(llm, tiny_llama):
    async def run():
        old, new = await engine.get_tokenizer(), engine.get_tokenizer()
        assert old.encode("one") == new.encode("one") == pickle.loads(pickle.dumps(new)).encode("one")
        assert (await engine.get_model_config()).max_model_len == 64
        return [output async for output in engine.generate("one", GREEDY, "id")][-1:]

    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_llama, max_model_len=64, disable_log_requests=True))
    assert tokens(asyncio.run(run())) == tokens(llm.generate("one", GREEDY))
    assert engine.is_running
    engine.shutdown_background_loop()
    assert engine.errored
