"""A step's outputs are made while the next step runs."""

import asyncio
import threading

import pytest

from octavo import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.engine import startup
from octavo.engine.overlap import Overlap
from octavo.engine.sync_engine import SyncEngine
from octavo.errors import EngineDeadError
from octavo.executor.worker import Worker
from octavo.sampling_params import RequestOutputKind
from tests.support.processes import PATIENCE_SECONDS
from tests.support.same_answer import drafts_of_random_lengths


def has_helper():
    return any(thread.name == "octavo-outputs" for thread in threading.enumerate())


def test_answers_are_the_same_with_and_without_a_free_processor(tiny_llama, monkeypatch):
    common = {"seed": 2, "allowed_token_ids": [70, 71, 72], "temperature": 2, "max_tokens": 50, "logprobs": 1}
    found, params = [], [SamplingParams(n=2, prompt_logprobs=1, **common)]
    for count in (1, 2):
        monkeypatch.setattr(startup, "count_processors", lambda count=count: count)
        others = has_helper()
        with drafts_of_random_lengths(), LLM(tiny_llama, num_threads=1, max_num_batched_tokens=16) as llm:
            if count == 1:
                text = llm.generate([[70] * 40], params[0], use_tqdm=False)[0].outputs[0].text
                params += [SamplingParams(stop=[text[end - 4 : end]], **common) for end in (9, 20, 33)]
            results = llm.generate([[70] * 40] * len(params), params, use_tqdm=False)
            assert has_helper() == (others or count == 2)
        assert has_helper() == others
        found.append([(result.outputs, result.prompt_logprobs) for result in results])
    assert found[0] == found[1]
    assert [outputs[0].finish_reason for outputs, _ in found[1]] == ["length", "stop", "stop", "stop"]


def test_a_token_reaches_its_reader_before_the_next_step_ends(tiny_llama, monkeypatch):
    monkeypatch.setattr(startup, "count_processors", lambda: 2)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_llama, num_threads=1, speculation=False))
    permits, run = threading.Semaphore(1), Worker.run

    def run_once_the_last_token_is_read(worker, model_input):
        assert permits.acquire(timeout=PATIENCE_SECONDS)
        return run(worker, model_input)

    async def read():
        params = SamplingParams(max_tokens=6, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        return [
            (len(output.outputs[0].token_ids), permits.release()) async for output in engine.generate([5], params, "a")
        ]

    monkeypatch.setattr(Worker, "run", run_once_the_last_token_is_read)
    try:
        assert asyncio.run(read()) == [(1, None)] * 6
    finally:
        engine.shutdown()


def test_closing_on_the_helper_does_not_wait_for_the_step_that_waits_for_it(tiny_llama, monkeypatch):
    """The garbage collector may run a finaliser that closes the engine on any thread."""
    monkeypatch.setattr(startup, "count_processors", lambda: 2)
    llm, make_outputs, waited_for = LLM(tiny_llama, num_threads=1), SyncEngine._make_outputs, []

    def close_and_make_outputs(engine, updates):
        if threading.current_thread().name == "octavo-outputs":
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "join", lambda thread, timeout: waited_for.append(thread.name))
                llm.close()
        return make_outputs(engine, updates)

    monkeypatch.setattr(SyncEngine, "_make_outputs", close_and_make_outputs)
    with llm, pytest.raises(EngineDeadError, match="has been closed"):
        llm.generate([[5]], SamplingParams(max_tokens=50, ignore_eos=True), use_tqdm=False)
    assert not waited_for


@pytest.mark.parametrize("is_started", [False, True])
def test_a_fault_in_the_work_reaches_the_engine(is_started):
    overlap = Overlap()
    overlap.defer(lambda: 1 / 0)
    if is_started:
        overlap.start()
    with pytest.raises(ZeroDivisionError):
        overlap.finish()
    overlap.finish()
    overlap.close()
