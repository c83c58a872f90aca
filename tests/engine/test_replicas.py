import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo import LLMEngine, SamplingParams
from octavo.engine import engine_thread
from octavo.engine.engine_thread import EngineThread
from octavo.errors import EngineDeadError, InvalidRequestError
from octavo.scheduler import replicas
from tests.engine.fake_model import fake_replicas

PATIENCE_SECONDS = 30
DEATH = "Rank 1 was killed by SIGKILL."


class Rig:
    def __init__(self, count=2, **arguments):
        self.builder, self.engine, self.executors = fake_replicas(count, runs_ahead=False, **arguments)
        self.request_count = 0

    def request(self, prompt, **values):
        self.request_count += 1
        return self.builder.from_prompt(prompt, SamplingParams(**{"max_tokens": 4, **values}), str(self.request_count))

    def add(self, *prompts, **values):
        for prompt in prompts:
            self.engine.add_request(self.request(prompt, **values))

    def finish(self):
        """The last outputs, in the requests' order."""
        outputs = {}
        while self.engine.has_work:
            outputs |= {int(output.request_id): output for output in self.engine.step()}
        assert self.engine.stats().cache_usage == 0
        assert not any(executor.admissions for executor in self.executors)
        return [output for _, output in sorted(outputs.items())]

    def assignments(self):
        """The replica of each sequence that ran."""
        found = {
            admission.sequence_id: number
            for number, executor in enumerate(self.executors)
            for step in executor.steps
            for admission in step.admitted
        }
        return [number for _, number in sorted(found.items())]

    def hold(self, number):
        """Make a replica's steps hang. Returns an event that is set once it has one."""
        executor, has_step = self.executors[number], threading.Event()
        executor.is_held, submit = True, executor.submit
        executor.submit = lambda step: (submit(step), has_step.set())[0]
        return has_step


@pytest.fixture
def threaded(monkeypatch):
    """A rig, its engine's thread, and a function that starts a request and returns the future of its last output."""
    # So that a lost signal hangs, and is not made up for by the next look.
    for module in (replicas, engine_thread):
        monkeypatch.setattr(module, "_WAIT_SECONDS", 2 * PATIENCE_SECONDS)
    rig = Rig()
    thread = EngineThread(rig.engine)

    def start(prompt, **values):
        request = rig.request(prompt, **values)
        return callers.submit(lambda: list(thread.stream([request]))[-1])

    with ThreadPoolExecutor(16) as callers:
        yield rig, thread, start
        thread.close()


def test_replicas_give_the_answers_of_one():
    def answers(count):
        rig = Rig(count)
        rig.add(*(f"{'shared ' * (number % 9)}{number}" for number in range(30)), n=2, max_tokens=9)
        outputs = rig.finish()
        assert set(rig.assignments()) == set(range(count))
        return [[completion.text for completion in output.outputs] for output in outputs]

    assert answers(3) == answers(1)


def test_unrelated_requests_are_shared_out_and_their_sequences_stay_together():
    rig = Rig()
    rig.add("a", n=3)
    rig.add("b", "c", "d", "e", "f")
    rig.finish()
    assert rig.assignments() == [0, 0, 0, 1, 1, 1, 0, 1]


def test_a_prompt_that_is_still_to_be_computed_counts_as_load():
    rig = Rig()
    rig.add("a" * 250, "b", "c", "d")
    rig.finish()
    assert rig.assignments() == [0, 1, 1, 1]


def test_the_next_turn_goes_where_its_history_is_until_that_is_forgotten():
    rig = Rig()
    for prompt in ("a" * 40, "b" * 40, "b" * 50, "b" * 60, "a" * 50):
        rig.add(prompt)
        (output,) = rig.finish()
    assert (rig.assignments(), output.num_cached_tokens) == ([0, 1, 1, 1, 0], 32)
    rig.engine.reset_prefix_cache()
    rig.add("b" * 70, "a" * 70)
    assert [output.num_cached_tokens for output in rig.finish()] == [0, 0]
    assert rig.assignments()[5:] == [0, 1]


@pytest.mark.parametrize(("caching", "assignments"), [(True, [0, 1, 1, 0]), (False, [0, 1, 0, 1])])
def test_requests_that_arrive_together_follow_each_other_s_prefixes(caching, assignments):
    rig = Rig(enable_prefix_caching=caching)
    rig.add("a" * 100, "b" * 100, "b" * 100, "a" * 100)
    cached = [output.num_cached_tokens for output in rig.finish()]
    assert (rig.assignments(), cached) == (assignments, [0, 0, 96 * caching, 96 * caching])


def test_a_popular_prefix_spreads_to_every_replica():
    rig = Rig()
    rig.add(*("a" * 200 + str(number) for number in range(10, 30)))
    rig.finish()
    assert rig.assignments().count(0) == 10


def test_aborted_and_refused_requests_leave_no_trace_in_the_routing():
    rig = Rig()
    rig.add("a" * 200)
    rig.engine.abort_request("1")
    too_long = rig.request("a" * 200)
    object.__setattr__(too_long, "max_length", 5000)
    with pytest.raises(InvalidRequestError, match="KV cache"):
        rig.engine.add_request(too_long)
    rig.add("b", "c", "a" * 200)
    rig.finish()
    assert rig.assignments() == [1, 0, 1]


def test_stats_add_up():
    rig = Rig()
    rig.add(*["a" * 17] * 20, max_tokens=8)
    rig.engine.step()
    stats = rig.engine.stats()
    assert (stats.running_count, stats.waiting_count) == (16, 4)
    assert (stats.prefix_query_count, stats.prefix_hit_count, stats.cache_usage) == (16 * 17, 14 * 16, 9 / 64)
    rig.engine.close()
    assert all(executor.is_closed for executor in rig.executors)


def test_a_slow_replica_holds_up_neither_another_nor_an_abort(threaded):
    rig, thread, start = threaded
    has_step = rig.hold(0)
    slow = start("a", max_tokens=1)
    assert has_step.wait(PATIENCE_SECONDS)
    assert start("b", max_tokens=20).result(PATIENCE_SECONDS).outputs[0].finish_reason == "length"
    assert not slow.done()
    has_step.clear()
    rig.executors[0].finish_oldest()
    assert slow.result(PATIENCE_SECONDS).outputs[0].finish_reason == "length"
    # The step that releases it.
    assert has_step.wait(PATIENCE_SECONDS)
    has_step.clear()
    stuck = start("c")
    assert has_step.wait(PATIENCE_SECONDS)
    thread.abort(["3"])
    assert stuck.result(PATIENCE_SECONDS).outputs[0].finish_reason == "abort"


def test_a_death_while_idle_stops_the_engine(threaded):
    rig, thread, start = threaded
    closed = threading.Event()
    rig.executors[0].close = closed.set
    rig.executors[1].die(DEATH)
    assert closed.wait(PATIENCE_SECONDS)
    for call in (thread.check_health, start("a").result):
        with pytest.raises(EngineDeadError, match=DEATH):
            call()


def test_a_death_fails_running_and_waiting_requests_on_every_replica(threaded):
    rig, thread, start = threaded
    futures = []
    for number in range(2):
        has_step = rig.hold(number)
        futures.append(start("a", n=12, seed=0))
        assert has_step.wait(PATIENCE_SECONDS)
    assert thread.stats().waiting_count == 8
    rig.executors[1].die(DEATH)
    for future in futures:
        with pytest.raises(EngineDeadError, match=DEATH):
            future.result(PATIENCE_SECONDS)


def test_an_engine_that_is_stepped_by_hand_tells_of_a_death():
    rig = Rig()
    engine = LLMEngine(rig.builder, rig.engine)
    rig.executors[0].die(DEATH)
    rig.executors[1].die("A later failure.")
    for call in (engine.check_health, engine.step, lambda: engine.add_request("id", "a")):
        with pytest.raises(EngineDeadError, match=DEATH):
            call()
