"""Loading and unloading, with models that are only sizes."""

import asyncio
import math
import random
import threading
from types import SimpleNamespace

import pytest

from octavo.errors import CheckpointError, GenerationError
from octavo.server.models.entry import ModelEntry
from octavo.server.models.manager import ModelManager
from tests.support.waiting import PATIENCE_SECONDS


class Machine:
    def __init__(self, memory, idle_seconds=None, **sizes):
        self.manager = ModelManager(memory, idle_seconds)
        self.entries = {name: self._entry(name, size) for name, size in sizes.items()}
        self.events, self.in_memory, self.peak = [], {}, 0
        self.may_load = threading.Event()
        self.may_load.set()
        self.broken = set()

    def _entry(self, name, size):
        def shut_down():
            assert not entry.request_count
            self.events.append(f"-{name}")
            del self.in_memory[name]

        def load():
            assert self.may_load.wait(PATIENCE_SECONDS)
            if name in self.broken:
                raise CheckpointError("/private/file is damaged")
            self.events.append(f"+{name}")
            self.in_memory[name] = size
            self.peak = max(self.peak, sum(self.in_memory.values()))
            engine = SimpleNamespace(is_stopped=False, shutdown=shut_down, release_when_idle=lambda: None)
            return SimpleNamespace(name=name, engine=engine)

        entry = ModelEntry([name], [], None, None, None, {}, load, size)
        return entry

    async def start(self, name):
        task = asyncio.create_task(self.manager.acquire(self.entries[name]))
        await asyncio.sleep(0)
        return task

    async def hold(self, name):
        return await asyncio.wait_for(await self.start(name), PATIENCE_SECONDS)

    def release(self, name):
        self.manager.release(self.entries[name])

    async def use(self, names):
        for name in names:
            assert (await self.hold(name)).name == name
            self.release(name)

    async def until(self, *events):
        while len(self.events) < len(events):
            await asyncio.sleep(0.001)
        assert self.events == list(events)


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr("octavo.server.models.manager._free_memory", lambda: None)


def on_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), PATIENCE_SECONDS))


@on_loop
async def test_the_least_recently_used_idle_model_goes():
    machine = Machine(2, a=1, b=1, c=1)
    await machine.use("abac")
    await machine.hold("a")
    await machine.use("cb")
    assert machine.events == ["+a", "+b", "-b", "+c", "-c", "+b"]


@on_loop
async def test_a_small_model_stays_if_a_large_one_has_to_go_anyway():
    machine = Machine(9, s=1, a=8, b=8)
    await machine.use("sab")
    assert machine.events == ["+s", "+a", "-a", "+b"]


@on_loop
async def test_requests_share_a_load_and_only_they_fail_with_it():
    machine = Machine(9, a=1, b=1, c=1)
    await machine.use("c")
    machine.may_load.clear()
    machine.broken.add("a")
    waiting = [await machine.start(name) for name in "aabb"]
    assert [entry.status for entry in machine.entries.values()] == ["loading", "loading", "loaded"]
    await machine.use("c")
    machine.may_load.set()
    *failures, first, second = await asyncio.gather(*waiting, return_exceptions=True)
    assert [type(error) for error in failures] == [GenerationError] * 2 and first is second
    machine.broken.clear()
    await machine.use("a")
    assert machine.events == ["+c", "+b", "+a"]


@on_loop
async def test_a_busy_model_drains_so_that_steady_traffic_starves_no_other():
    machine = Machine(2, a=1, b=1, c=1)
    for name in "aab":
        await machine.hold(name)
    third = await machine.start("c")
    late = await machine.start("a")
    machine.release("a")
    await machine.use("b")
    assert not (third.done() or late.done())
    machine.release("a")
    await third
    machine.release("c")
    await late
    assert machine.events == ["+a", "+b", "-a", "+c", "-c", "+a"]


@on_loop
async def test_a_client_that_leaves_ends_the_draining():
    machine = Machine(1, a=1, b=1)
    await machine.hold("a")
    other, late = await machine.start("b"), await machine.start("a")
    other.cancel()
    await late
    assert machine.events == ["+a"]


@on_loop
async def test_a_model_that_fits_need_not_wait_behind_one_that_does_not():
    machine = Machine(9, a=8, b=8, s=1)
    await machine.hold("a")
    large = await machine.start("b")
    await machine.use("s")
    machine.release("a")
    await large
    assert machine.events == ["+a", "+s", "-a", "+b"]


@on_loop
async def test_time_unloads_only_an_idle_model():
    machine = Machine(9, 0.01, a=1, b=1, c=1)
    await machine.hold("a")
    await machine.hold("b")
    machine.manager.keep_for(machine.entries["b"], math.inf)
    machine.release("b")
    await machine.use("c")
    await machine.until("+a", "+b", "+c", "-c")
    machine.manager.keep_for(machine.entries["b"], 0)
    await machine.until("+a", "+b", "+c", "-c", "-b")


@on_loop
async def test_a_model_whose_engine_has_failed_is_loaded_again():
    machine = Machine(9, a=1)
    await machine.use("a")
    machine.entries["a"].model.engine.is_stopped = True
    await machine.use("a")
    assert machine.events == ["+a", "-a", "+a"]


@on_loop
async def test_any_traffic_is_answered_within_the_memory():
    machine, rng = Machine(10, 0.002, a=1, b=3, c=5, d=6, e=10), random.Random(0)

    async def client():
        for _ in range(40):
            name = rng.choice("abcde")
            task = await machine.start(name)
            await asyncio.sleep(rng.choice([0, 0, 0.001]))
            if rng.random() < 0.3:
                task.cancel()
            (model,) = await asyncio.gather(task, return_exceptions=True)
            if not task.cancelled():
                await asyncio.sleep(rng.random() / 500)
                assert model is machine.entries[name].model and name in machine.in_memory
                machine.release(name)

    await asyncio.gather(*(client() for _ in range(8)))
    while machine.in_memory:
        await asyncio.sleep(0.001)
    assert machine.peak == 10
    assert not any(entry.request_count or entry.waiting for entry in machine.entries.values())


@on_loop
async def test_a_model_whose_going_would_not_help_answers_during_anothers_load():
    machine = Machine(10, s=1, a=9, b=9)
    await machine.use("s")
    machine.may_load.clear()
    first, second = await machine.start("a"), await machine.start("b")
    await machine.use("s")
    machine.may_load.set()
    await first
    machine.release("a")
    await second
    assert machine.events == ["+s", "+a", "-a", "+b"]
