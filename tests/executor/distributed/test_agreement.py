"""Ranks on GPUs take one type, run a step ahead, and do not wait for each other for ever."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.errors import ConfigurationError, EngineDeadError
from octavo.executor.distributed import executor
from octavo.executor.distributed.stalls import StallLimit
from octavo.sampling_params import StructuredOutputsParams
from octavo.scheduler.step import PLACEHOLDER_TOKEN
from tests.support.divergence import SMALL, divergence
from tests.support.machines import RTX_4090, T4, machine
from tests.support.simulated_gpus import simulating
from tests.support.tiny_models import save_tiny_model

PYTORCH_ALONE = {"triton_version": None, "bindings_version": None}


@pytest.mark.slow
def test_unlike_gpus_take_the_oldest_ones_type_and_a_small_shm_is_named_first(tmp_path, caplog):
    model = save_tiny_model(tmp_path, dtype=torch.bfloat16)
    with simulating(machine(RTX_4090, T4, free_shm=64 << 20, **PYTORCH_ALONE)):
        assert divergence(model, tensor_parallel_size=2) < 1e-4
    assert caplog.text.count("using float16, because Tesla T4 has no bfloat16") == 1
    assert caplog.text.index("--ipc=host") < caplog.text.index("back end cuda")


def test_a_rank_without_a_gpu_among_ranks_with_one_is_refused():
    handles = [SimpleNamespace(name=f"Rank {number}") for number in range(3)]
    assert executor._find_oldest(handles, [RTX_4090, T4, RTX_4090]) == T4
    assert executor._find_oldest(handles, [None] * 3) is None
    with pytest.raises(ConfigurationError, match="Rank 2 has no usable GPU"):
        executor._find_oldest(handles, [T4, T4, None])


@pytest.mark.slow
def test_a_step_is_submitted_before_its_token_is_known_and_changes_no_answer(tiny_llama, monkeypatch):
    def watch(own, step):
        early.append(any(PLACEHOLDER_TOKEN in chunk.token_ids for chunk in step.chunks))
        return submit(own, step)

    early, submit = [], executor.DistributedExecutor.submit
    monkeypatch.setattr(executor.DistributedExecutor, "submit", watch)
    prompts = ["Once upon a time", "The", "A list:"]
    params = [
        SamplingParams(seed=1, max_tokens=12, repetition_penalty=1.5, ignore_eos=True),
        SamplingParams(temperature=0, max_tokens=12, stop=["e"]),
        SamplingParams(
            temperature=0, max_tokens=12, structured_outputs=StructuredOutputsParams(regex="[0-9]{3}-[a-z]{4}")
        ),
    ]
    texts = []
    with simulating(machine(T4, T4, **PYTORCH_ALONE)):
        for size in (1, 2):
            with LLM(tiny_llama, tensor_parallel_size=size, **SMALL) as llm:
                texts.append([result.outputs[0].text for result in llm.generate(prompts, params, use_tqdm=False)])
    assert texts[0] == texts[1]
    assert sum(early) >= 10


@pytest.mark.skipif(sys.platform != "linux", reason="needs SIGSTOP")
@pytest.mark.parametrize(("shares_memory", "stopped"), [("1", 1), ("0", 0)])
@pytest.mark.slow
def test_the_rank_that_the_others_wait_for_is_named(tiny_llama, monkeypatch, shares_memory, stopped):
    monkeypatch.setenv("OCTAVO_SHARED_MEMORY", shares_memory)
    before = psutil.Process().children()
    with LLM(tiny_llama, device="cpu", tensor_parallel_size=2, distributed_timeout_seconds=3) as llm:
        ranks = [child for child in psutil.Process().children() if child not in before]
        [rank] = [child for child in ranks if child.cmdline()[-3] == str(stopped)]
        llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)
        rank.suspend()
        with ThreadPoolExecutor(1) as caller, pytest.raises(EngineDeadError) as failure:
            caller.submit(llm.generate, "Hello", use_tqdm=False).result(60)
    assert f"Rank {stopped} (process {rank.pid} " in str(failure.value)
    assert "no progress for 3 s, and is the furthest behind" in str(failure.value)
    assert not psutil.wait_procs(ranks, 10)[1]


def make_ranks(*counts):
    return [
        SimpleNamespace(name=f"Rank {number}", progress=0, pending_count=pending, collective_count=collectives)
        for number, (pending, collectives) in enumerate(counts)
    ]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([(2, 9), (2, 8), (2, 3), (2, 3)], "Rank 1 has made no progress"),
        ([(1, 9), (1, 9), (2, 12), (2, 11)], "Rank 3 has made no progress"),
        ([(1, 9), (1, 9), (1, 4), (1, 4)], "Rank 0 and Rank 1 have stood at the same collective"),
    ],
)
def test_who_is_named_in_a_pipeline(counts, message):
    messages, has_ended = [], threading.Event()
    idle = make_ranks(*[(0, 0)] * 4)
    limit = StallLimit([idle, make_ranks(*counts)], 2, 0.02, lambda text: (messages.append(text), has_ended.set()))
    assert not has_ended.wait(0.1), "ranks may load for any time"
    limit.is_suspended = False
    assert has_ended.wait(30)
    assert messages[0].startswith(message)


def test_a_slow_rank_is_waited_for():
    class SlowRank:
        pending_count, polls = 1, 0

        @property
        def progress(self):
            self.polls += 1
            if self.polls == 100:
                has_waited.set()
            return self.polls // 15

    has_waited = threading.Event()
    limit = StallLimit([[SlowRank()]], 1, 0.02, pytest.fail)
    limit.is_suspended = False
    assert has_waited.wait(30)
    limit.close()
