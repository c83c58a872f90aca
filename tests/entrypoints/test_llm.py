import _thread
import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from octavo import LLM, SamplingParams
from octavo.errors import ConfigurationError, EngineDeadError, GenerationError, InvalidRequestError
from tests.engine.fake_model import fake_parts, ids

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def executor(monkeypatch):
    *parts, executor = fake_parts()
    monkeypatch.setattr("octavo.entrypoints.llm.start_engine", lambda *arguments: parts)
    return executor


@pytest.fixture
def llm(executor):
    with LLM("fake") as llm:
        yield llm


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def run_script(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_results_come_in_the_prompts_order(llm, executor, capsys):
    lengths = [9, 2, 5]
    prompts = ["one", {"prompt": "two"}, ids("three")]
    batch = llm.generate(prompts, [SamplingParams(temperature=0, max_tokens=n) for n in lengths])
    assert len(executor.steps[0].admitted) == 3
    assert "3/3" in capsys.readouterr().err
    alone = [texts(llm.generate(prompt, use_tqdm=False))[0] for prompt in prompts]
    assert texts(batch) == [text[:length] for text, length in zip(alone, lengths, strict=True)]
    assert (llm.generate([]), capsys.readouterr().err) == ([], "")


def test_no_prompt_runs_if_one_is_bad(llm, executor):
    with pytest.raises(InvalidRequestError, match=r"index 1.*empty"):
        llm.generate(["fine", ""])
    with pytest.raises(InvalidRequestError, match="2 prompts but 1"):
        llm.generate(["a", "b"], [SamplingParams()])
    assert not executor.steps


def test_what_is_not_supported_is_refused_by_name(llm):
    with pytest.raises(InvalidRequestError, match="prompt_adapter_request"):
        llm.generate("hi", prompt_adapter_request=object())
    with pytest.raises(InvalidRequestError, match="priority"):
        llm.chat(HELLO, priority=[1])
    with pytest.raises(InvalidRequestError, match="tools"):
        llm.stream("hi", tools=[])
    with pytest.raises(ConfigurationError, match="max_modle_len"):
        LLM("fake", max_modle_len=5)


def test_chat_takes_one_conversation_or_many(llm):
    (one,) = llm.chat(HELLO, chat_template_kwargs={"cue": ">"})
    assert (one.prompt, one.prompt_token_ids) == ("[hello]>", ids("[hello]>"))
    many = llm.chat([HELLO, HELLO * 2], add_generation_prompt=False, chat_template_kwargs={"cue": ">"})
    assert [output.prompt for output in many] == ["[hello]", "[hello][hello]"]


def test_a_stream_joins_to_the_whole(llm):
    assert "".join(texts(llm.stream("hi"))) == texts(llm.generate("hi"))[0]
    options = {"chat_template_kwargs": {"cue": ">"}}
    assert "".join(texts(llm.stream(HELLO, **options))) == texts(llm.chat(HELLO, **options))[0]


def test_a_failed_request_loses_no_other_s_result(llm, executor):
    executor.outcomes.append("The logits are not numbers.")
    failed, fine = (output.outputs[0] for output in llm.generate(["a", "b"]))
    assert (failed.finish_reason, failed.stop_reason) == ("error", "The logits are not numbers.")
    assert (fine.finish_reason, len(fine.text)) == ("length", 16)


def test_a_failed_stream_raises(llm, executor):
    executor.outcomes.append("The logits are not numbers.")
    with pytest.raises(GenerationError, match="not numbers"):
        list(llm.stream("a"))


@pytest.mark.parametrize("how", ["close", "interrupt"])
def test_leaving_a_call_aborts_it_and_the_next_one_works(llm, executor, how):
    def stall_the_first_sequence(step):
        if how == "interrupt" and step is executor.steps[0]:
            _thread.interrupt_main()
        if step is not executor.steps[0] and any(chunk.sequence_id == 0 for chunk in step.chunks):
            executor.outcomes.append(0)

    executor.before_step = stall_the_first_sequence
    if how == "close":
        stream = llm.stream("hi")
        next(stream)
        stream.close()
    else:
        with pytest.raises(KeyboardInterrupt):
            llm.generate("hi")
    assert len(texts(llm.generate("hi"))[0]) == 16
    assert 0 not in executor.admissions


def test_the_prefix_cache_can_be_reset(llm):
    def cached():
        return llm.generate("a" * 40)[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]


def test_many_threads_and_a_running_event_loop(llm):
    async def in_a_notebook():
        return texts(llm.generate(prompts))

    prompts = [f"prompt {number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda prompt: texts(llm.generate(prompt, use_tqdm=False))[0], prompts))
    assert threaded == asyncio.run(in_a_notebook())


def test_close_is_final_and_may_be_repeated(llm, executor):
    llm.close()
    assert executor.is_closed
    with pytest.raises(EngineDeadError, match="closed"):
        llm.generate("hi")


def test_a_dropped_llm_is_closed_once_its_streams_are_gone(executor):
    stream = LLM("fake").stream("hi")
    assert len("".join(texts(stream))) == 16
    assert executor.is_closed


def test_importing_loads_no_torch():
    result = run_script("import sys; from octavo import *; print({'torch', 'transformers'} & {*sys.modules})")
    assert result.stdout == "set()\n", result.stderr


def test_a_script_may_end_in_the_middle_of_a_stream():
    result = run_script(
        """
import octavo.entrypoints.llm
from tests.engine.fake_model import fake_parts

*parts, executor = fake_parts()
executor.outcomes.extend([1] + [0] * 10**6)
executor.close = lambda: print("closed")
octavo.entrypoints.llm.start_engine = lambda *arguments: parts
stream = octavo.LLM("fake").stream("hi")
next(stream)
"""
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "closed\n", "")
