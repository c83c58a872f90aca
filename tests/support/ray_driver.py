"""A driver that the tests of Ray run in a host of their own. It checks the launcher, and then waits to be killed."""

import os
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError, EngineDeadError
from octavo.executor.distributed import ray_actors, ray_calls, ray_rank
from octavo.executor.distributed.cluster import RankError
from octavo.executor.distributed.launch import launch
from tests.support.waiting import wait_until

PATIENCE_SECONDS = 60
ARGUMENTS = EngineArgs("unused", device="cpu", distributed_executor_backend="ray")
deaths = queue.SimpleQueue()


class Probe:
    """A fake `Rank`. The real one would load torch."""

    collective_count = 7

    def __init__(self):
        self.seen = []

    @property
    def progress(self):
        return len(self.seen)

    def run(self, value):
        self.seen.append(value)
        return self.seen

    def look(self):
        return os.getpid(), dict(os.environ)

    def fail(self, error):
        raise error

    def hang(self):
        threading.Event().wait()


class ProbedActor(ray_rank.RankActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._rank = Probe()


def start():
    cluster = launch(ARGUMENTS, 1, deaths.put)
    [rank] = cluster.ranks
    pid, variables = rank.call("look").result(PATIENCE_SECONDS)
    return cluster, rank, psutil.Process(pid), variables


def check_calls():
    # The cluster has to outlive the thread that started it.
    with ThreadPoolExecutor() as pool, pytest.raises(ConfigurationError, match="needs 100000 ranks"):
        pool.submit(launch, ARGUMENTS, 100_000, deaths.put).result()
    # Set after Ray has started, so they are not inherited.
    os.environ.update(VLLM_SHARED="a", OCTAVO_SHARED="b", VLLM_HOST_IP="c", VLLM_API_KEY="d", OTHER="e")
    cluster, rank, process, variables = start()
    assert (variables["VLLM_SHARED"], variables["OCTAVO_SHARED"]) == ("a", "b")
    assert not {"VLLM_HOST_IP", "VLLM_API_KEY", "OTHER"} & set(variables)

    # The first is large enough to go through Ray's object store.
    values = [bytes(1 << 20), *range(20)]
    replies = [rank.call("run", value) for value in values]
    assert [reply.result(PATIENCE_SECONDS) for reply in replies] == [values[: end + 1] for end in range(len(values))]
    wait_until(lambda: (rank.progress, rank.collective_count) == (len(values), 7), PATIENCE_SECONDS)
    assert type(rank.call("fail", ConfigurationError("ours")).exception(PATIENCE_SECONDS)) is ConfigurationError
    with pytest.raises(RankError, match=r"(?s)KeyError: 'theirs'.*In rank 0.*in fail"):
        rank.call("fail", KeyError("theirs")).result(PATIENCE_SECONDS)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigurationError, match="has 0 free"):
        patch.setattr(ray_actors, "_PLACEMENT_SECONDS", 1)
        launch(ARGUMENTS, 1, deaths.put)

    hung = rank.call("hang")
    cluster.close()
    cluster.close()
    assert type(hung.exception(PATIENCE_SECONDS)) is EngineDeadError
    process.wait(PATIENCE_SECONDS)
    assert deaths.empty()


def check_idle_death(cause, pattern):
    _, rank, process, _ = start()
    process.send_signal(cause)
    message = deaths.get(timeout=PATIENCE_SECONDS)
    with pytest.raises(EngineDeadError, match=rf"^Rank 0 on \S+ \(127.0.0.1\) died: .*{pattern}") as failure:
        rank.call("run", 0).result(PATIENCE_SECONDS)
    assert str(failure.value) == message
    if cause == signal.SIGSTOP:
        process.resume()
    process.wait(PATIENCE_SECONDS)
    assert deaths.empty()


if __name__ == "__main__":
    # The address that Ray would find, if this host had a route out.
    ray._private.services.node_ip_address_from_perspective = lambda _=None: sys.argv[1]
    ray_actors.RankActor = ProbedActor
    check_calls()
    check_idle_death(signal.SIGKILL, "killed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray_calls, "_SILENCE_SECONDS", 3)
        check_idle_death(signal.SIGSTOP, "has not answered")
    start()[1].call("hang")
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    print("checked", flush=True)
    sys.stdin.read()
