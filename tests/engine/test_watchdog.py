"""The health check fails while something hangs, and only then."""

import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest
import torch

from octavo import AsyncLLM, EngineArgs, SamplingParams
from octavo.engine import sync_engine
from octavo.engine.watchdog import Watchdog
from octavo.errors import EngineDeadError
from octavo.executor.distributed.cluster import RankAssignment
from octavo.executor.distributed.processes import Processes
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.interface import AttentionSpec, Projection
from octavo.ops.reference.backend import ReferenceOps
from octavo.weights.forms import FloatWeight
from tests.engine.fake_model import fake_replicas
from tests.support.app import served_in_process
from tests.support.waiting import wait_until

STALL_SECONDS = 0.3
needs_signals = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGSTOP")


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(sync_engine, "_STALL_SECONDS", STALL_SECONDS)


def is_healthy(engine):
    try:
        (engine.check if isinstance(engine, Watchdog) else lambda: asyncio.run(engine.check_health()))()
    except EngineDeadError:
        return False
    return True


def generate(engine, request_id="", **values):
    async def last():
        params = SamplingParams(max_tokens=2, ignore_eos=True, **values)
        return [output async for output in engine.generate("Once", params, request_id)][-1]

    return asyncio.run(last()).outputs[0].finish_reason


def test_health_fails_while_a_logits_processor_hangs(tiny_llama):
    may_go_on = threading.Event()

    def hang(token_ids, logits):
        may_go_on.wait()
        return logits

    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama))
    with served_in_process(engine) as served, ThreadPoolExecutor() as callers:
        try:
            held = callers.submit(generate, engine, logits_processors=[hang])
            wait_until(lambda: httpx2.get(f"{served.url}/health", trust_env=False).status_code == 503, 30)
            refused = httpx2.post(f"{served.url}/v1/completions", json={"prompt": "Once"}, trust_env=False)
            assert (refused.status_code, "no progress" in refused.text) == (503, True)
        finally:
            may_go_on.set()
        assert held.result() == "length"
        assert httpx2.get(f"{served.url}/health", trust_env=False).status_code == 200
    engine.shutdown()


def test_one_replica_that_hangs_shows_while_another_works():
    builder, core, executors = fake_replicas(2, runs_ahead=False)
    executors[0].is_held = True
    engine = AsyncLLM(builder, core)
    with ThreadPoolExecutor() as callers:
        try:
            callers.submit(generate, engine, "held")
            wait_until(lambda: executors[0].steps)
            wait_until(lambda: generate(engine) == "length" and not is_healthy(engine), 30)
        finally:
            engine.shutdown()


@needs_signals
@pytest.mark.slow
def test_a_stopped_rank_shows_whether_or_not_it_has_work(tiny_llama):
    before = psutil.Process().children()
    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama, device="cpu", tensor_parallel_size=2))
    rank = next(
        child for child in psutil.Process().children() if child not in before and "rank_main" in str(child.cmdline())
    )
    with ThreadPoolExecutor() as callers:
        try:
            rank.suspend()
            wait_until(lambda: not is_healthy(engine), 30)
            rank.resume()
            wait_until(lambda: is_healthy(engine))

            rank.suspend()
            held = callers.submit(generate, engine)
            wait_until(lambda: engine.stats().running_count and not is_healthy(engine), 30)
            rank.resume()
            assert held.result() == "length"
            wait_until(lambda: is_healthy(engine))
        finally:
            engine.shutdown()


def test_a_rank_reports_progress_within_a_call():
    cluster = Processes([RankAssignment(None, None, 1, 1)], lambda cause: None, "tests.support.plain_rank")
    try:
        [rank] = cluster.ranks
        reply = rank.call("work_for_ever")
        wait_until(lambda: rank.progress >= 2)
        assert not reply.done()
    finally:
        cluster.close()


@pytest.mark.parametrize("make", [ReferenceOps, lambda: CpuOps("portable", 1)], ids=["reference", "cpu"])
def test_one_large_op_makes_progress_many_times(make):
    ops = make()
    product = ops.linear([Projection(ops.matrix(FloatWeight(torch.zeros(4096, 1024))))])
    attention = ops.program(ops.packed_attention(AttentionSpec(1, 1, 2, 1.0)), 3)
    qkv, angles = ops.from_tensor(torch.zeros(2048, 6)), ops.from_tensor(torch.zeros(2048, 0))
    counts = [ops.progress]
    product(ops.from_tensor(torch.zeros(1, 1024)))
    counts.append(ops.progress)
    attention(qkv, angles, torch.tensor([0, 2048], dtype=torch.int32).numpy())
    assert min(counts[1] - counts[0], ops.progress - counts[1]) >= 4


class Replica:
    """It is always in one step, and advances at every `period`th look of the watchdog."""

    def __init__(self, period):
        self.period, self.looks = period, 0

    def read(self):
        self.looks += threading.current_thread().name == "octavo-watchdog"
        return [(self.looks // self.period, True)]


def test_a_step_may_take_any_time_if_it_gets_on():
    replica = Replica(period=15)
    watchdog = Watchdog(replica.read, 0.02)
    while replica.looks < 200:
        assert is_healthy(watchdog)
        time.sleep(0.001)
    replica.period = 10**9
    wait_until(lambda: not is_healthy(watchdog))
    watchdog.close()


@needs_signals
@pytest.mark.slow
def test_a_pause_of_the_whole_process_is_no_stall():
    script = """
import os, signal, time
from octavo.engine.watchdog import Watchdog
watchdog = Watchdog(lambda: [(0, True)], 1)
time.sleep(0.12)
os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(0.12)
watchdog.check()
"""
    child = psutil.Popen([sys.executable, "-c", script])
    os.waitpid(child.pid, os.WUNTRACED)
    time.sleep(1.1)
    child.send_signal(signal.SIGCONT)
    assert child.wait() == 0
