import asyncio

import pytest

from octavo import AsyncLLM, EngineArgs, SamplingParams
from octavo.errors import EngineDeadError, GenerationError, InvalidRequestError
from tests.engine.fake_model import fake_parts

SHORT = SamplingParams(max_tokens=5)


@pytest.fixture
def parts():
    return fake_parts("abc")


@pytest.fixture
def executor(parts):
    return parts[2]


@pytest.fixture
def engine(parts):
    engine = AsyncLLM(*parts[:2])
    yield engine
    engine.shutdown()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def last(outputs):
    return [output async for output in outputs][-1]


async def start_endless(engine, executor):
    """A stream that has made one token, and makes no more until the executor's outcomes are cleared."""
    executor.outcomes.extend([1] + [0] * 10**6)
    stream = engine.generate("hi", SHORT, "endless")
    assert (await anext(stream)).outputs[0].text == "a"
    return stream


def test_requests_run_together_on_any_loop(engine, executor):
    async def finals():
        requests = [engine.prepare("hi", SHORT, name) for name in "xyz"]
        return {o.request_id: o.outputs[0].text async for o in engine.run(requests) if o.finished}

    assert run(finals()) == run(finals()) == dict.fromkeys("xyz", "abcab")
    assert len(executor.steps[0].admitted) == 3


def test_an_abort_reaches_a_request_that_is_still_being_prepared(engine, executor):
    async def abort_at_once():
        executor.outcomes.extend([0] * 10**6)
        task = asyncio.create_task(last(engine.generate("hi", SHORT, "early")))
        await asyncio.sleep(0)
        await engine.abort("early")
        return (await task).outputs[0].finish_reason

    assert run(abort_at_once()) == "abort"


def test_a_loop_is_woken_at_most_once_a_step(engine, executor, monkeypatch):
    async def count_wakes():
        loop, calls = asyncio.get_running_loop(), []
        call = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *a: calls.append(call(*a)))
        params = SamplingParams(max_tokens=100)
        await asyncio.gather(*(last(engine.run([engine.prepare("hi", params, str(n))])) for n in range(8)))
        return len(calls)

    assert 0 < run(count_wakes()) <= len(executor.steps)


@pytest.mark.parametrize("how", ["close", "cancel", "abort"])
def test_a_reader_that_leaves_frees_its_request(engine, executor, how):
    async def leave():
        stream = await start_endless(engine, executor)
        if how == "close":
            await stream.aclose()
        elif how == "cancel":
            task = asyncio.create_task(last(stream))
            await asyncio.sleep(0)
            task.cancel()
        else:
            await engine.abort("endless")
            assert (await last(stream)).outputs[0].finish_reason == "abort"
        while executor.admissions:
            await asyncio.sleep(0.001)

    run(leave())
    assert (engine.stats().running_count, engine.stats().cache_usage) == (0, 0)
    assert executor.outcomes


def test_a_repeated_id_is_refused_and_spares_the_first(engine, executor):
    async def repeat():
        stream = await start_endless(engine, executor)
        with pytest.raises(InvalidRequestError, match="endless"):
            await last(engine.run([engine.prepare("hi", SHORT, name) for name in ("new", "endless")]))
        executor.outcomes = None
        return await last(stream)

    assert run(repeat()).outputs[0].text == "abcab"


def test_the_tokenizer_is_that_of_transformers(tiny_llama):
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama, max_model_len=64))
    assert engine.tokenizer("a b").input_ids == run(engine.get_tokenizer())("a b").input_ids
    engine.shutdown()


def test_a_fault_in_queueing_a_request_spares_the_engine(engine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("octavo.engine.sync_engine.RequestProgress", lambda *parts: 1 / 0)
        run(last(engine.generate("hi", SHORT, "first")))
    assert run(last(engine.generate("hi", SHORT, "second"))).outputs[0].text == "abcab"
    assert not engine.failure.done()


def test_a_failed_request_raises_and_the_next_one_runs(engine, executor):
    executor.outcomes.append("The logits are not numbers.")
    with pytest.raises(GenerationError, match="not numbers"):
        run(last(engine.generate("hi", SHORT, "id")))
    run(engine.check_health())
    assert run(last(engine.generate("hi", SHORT, "id"))).outputs[0].text == "abcab"


@pytest.mark.parametrize("message", ["a rank was lost", "closed"])
def test_when_the_engine_stops_every_caller_hears(engine, executor, message):
    def die(step):
        raise EngineDeadError(message)

    async def stop():
        stream = await start_endless(engine, executor)
        if message == "closed":
            engine.shutdown()
        else:
            executor.before_step = die
        for call in (last(stream), engine.check_health(), last(engine.generate("hi", SHORT, "late"))):
            with pytest.raises(EngineDeadError, match=message):
                await call

    run(stop())
    engine.shutdown()
    assert executor.is_closed
