"""Memory goes back when an engine closes, without the garbage collector, and when it falls idle."""

import asyncio
import gc
import sys
import weakref

import httpx2
import psutil
import pytest
import torch

from octavo import LLM, AsyncLLM, EngineArgs, LLMEngine, SamplingParams
from octavo.engine import engine_thread
from octavo.lora.request import LoRARequest
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.reference.backend import ReferenceOps
from tests.engine.fake_model import fake_parts
from tests.support.app import served_in_process
from tests.support.image_prompts import image_prompt, noise
from tests.support.peft_adapters import save_adapter
from tests.support.pooling_models import save_pooling_model
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until

SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=1)
MIB = 2**20
COLLECT = gc.collect


@pytest.fixture
def held(monkeypatch):
    """Gives what is alive of every matrix that has been loaded. The collector is off, also when it is called."""
    references = []

    def track(owner, weight_of):
        original = owner.matrix

        def matrix(ops, weight):
            made = original(ops, weight)
            references.append(weakref.ref(weight_of(made)))
            return made

        monkeypatch.setattr(owner, "matrix", matrix)

    # An op holds the Python object of its matrix.
    track(CpuOps, lambda matrix: matrix)
    track(ReferenceOps, lambda weight: weight.values)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    gc.disable()
    yield lambda: [reference() for reference in references if reference() is not None]
    gc.enable()


@pytest.mark.parametrize("kind", ["plain", "eager", "reference", "draft", "vision", "pooling"])
def test_closing_frees_the_weights(tiny_llama, tiny_vision_model, tmp_path, held, kind):
    if kind == "pooling":
        save_pooling_model(tmp_path)
        llm = LLM(tmp_path)
        llm.embed("Once")
    elif kind == "vision":
        llm = LLM(tiny_vision_model("qwen2_vl"))
        llm.generate(image_prompt("qwen2_vl", [noise(56, 56)]), SHORT)
    else:
        settings = {
            "eager": {"enforce_eager": True},
            "reference": {"backend": "reference"},
            "draft": {"speculative_config": {"model": tiny_llama}},
        }
        llm = LLM(tiny_llama, **settings.get(kind, {}))
        llm.generate("Once", SHORT)
    assert held()
    llm.close()
    assert not held()


def test_closing_frees_the_adapters(tiny_llama, tmp_path, held):
    request = LoRARequest("tuned", 1, save_adapter(tmp_path, tiny_llama))
    with LLM(tiny_llama, enable_lora=True) as llm:
        llm.generate("Once", SHORT, lora_request=request)
        adapter = weakref.ref(llm._input_processor.adapters.load(request).adapter)
    assert (held(), adapter()) == ([], None)


@pytest.mark.parametrize("kind", [LLM, AsyncLLM, LLMEngine])
def test_dropping_an_engine_frees_the_weights(tiny_llama, held, kind):
    engine = kind.from_engine_args(EngineArgs(tiny_llama))
    if kind is LLMEngine:
        engine.add_request("", "Once", SHORT)
        engine.step()
    elif kind is LLM:
        engine.generate("Once", SHORT)
    else:
        asyncio.run(drain(engine))
    assert held()
    del engine
    wait_until(lambda: not held(), 10)


@pytest.mark.parametrize("kind", ["transformers", "eager-tower", "failed-step"])
@pytest.mark.slow
def test_closing_frees_weights_that_are_in_a_cycle(tiny_llama, tiny_vision_model, held, monkeypatch, caplog, kind):
    monkeypatch.setattr(gc, "collect", COLLECT)
    model = tiny_vision_model("qwen2_vl") if kind == "eager-tower" else tiny_llama
    with LLM(model, model_impl="transformers" if kind == "transformers" else "auto", enforce_eager=True) as llm:
        if kind == "failed-step":
            # The captured log would keep the traceback.
            caplog.set_level("CRITICAL", "octavo")
            monkeypatch.setattr(CpuOps, "sample", lambda *_: 1 / 0)
        [output] = llm.generate("Once", SHORT)
        assert output.outputs[0].finish_reason == ("error" if kind == "failed-step" else "length")
        assert held()
    assert not held()


async def drain(engine):
    async for _ in engine.generate("Once", SHORT, ""):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory as Linux counts it")
@pytest.mark.parametrize("executor", ["uni", "mp"])
@pytest.mark.slow
def test_an_idle_engine_gives_its_scratch_back(tmp_path, monkeypatch, executor):
    monkeypatch.setattr(engine_thread, "_IDLE_SECONDS", 0.5, raising=False)
    # The logits of a step take 128 MiB.
    model = save_tiny_model(tmp_path, vocab_size=2**18, hidden_size=12, dtype=torch.bfloat16, tie_word_embeddings=True)
    before = psutil.Process().children()
    with LLM(model, distributed_executor_backend=executor, device="cpu") as llm:
        [process] = [child for child in psutil.Process().children() if child not in before] or [psutil.Process()]
        [first] = llm.generate("Once", SHORT)
        quiet = process.memory_info().rss
        llm.generate(["Once"] * 128, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
        assert process.memory_info().rss > quiet + 100 * MIB
        wait_until(lambda: process.memory_info().rss < quiet + 20 * MIB, 10)
        assert llm.generate("Once", SHORT)[0].outputs == first.outputs


def test_a_tower_works_again_after_its_scratch_has_gone(tiny_vision_model, monkeypatch):
    released = []
    monkeypatch.setattr(engine_thread, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr("octavo.engine.sync_engine.release_free_memory", lambda: released.append(True))
    with LLM(tiny_vision_model("qwen2_vl"), mm_processor_cache_gb=0, enable_prefix_caching=False) as llm:
        prompt = image_prompt("qwen2_vl", [noise(56, 56)])
        [first] = llm.generate(prompt, SHORT)
        released.clear()
        llm.reset_prefix_cache()
        wait_until(lambda: released)
        assert llm.generate(prompt, SHORT)[0].outputs == first.outputs


def test_scratch_goes_once_and_health_checks_do_not_put_that_off(monkeypatch):
    monkeypatch.setattr(engine_thread, "_IDLE_SECONDS", 0.1)
    builder, core, executor = fake_parts("abc")
    engine = AsyncLLM(builder, core)
    wait_until(lambda: asyncio.run(engine.check_health()) or executor.release_count == 1)
    with served_in_process(engine) as served:
        # This takes memory too, and never reaches the engine.
        httpx2.post(f"{served.url}/tokenize", json={"prompt": "hi"}, trust_env=False).raise_for_status()
        wait_until(lambda: executor.release_count == 2, 10)
    engine.shutdown()
    assert executor.release_count == 2
