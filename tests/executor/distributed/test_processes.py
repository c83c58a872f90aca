"""The `mp` launcher, with real processes around a rank that has no model."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from octavo.errors import CheckpointError, ConfigurationError, EngineDeadError, InvalidRequestError
from octavo.executor.distributed.cluster import RankAssignment, RankError
from octavo.executor.distributed.processes import Processes
from tests.support.processes import PATIENCE_SECONDS, is_running, survivors

ROOT = Path(__file__).parents[3]
MODULE = "tests.support.plain_rank"
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@contextmanager
def running(count=2, cores=None, module=MODULE):
    deaths = queue.SimpleQueue()
    cluster = Processes(
        [RankAssignment(None, cores and cores[rank], 1, count) for rank in range(count)], deaths.put, module
    )
    try:
        yield cluster, deaths
    finally:
        cluster.close()


def ask(rank, method, *arguments):
    return rank.call(method, *arguments).result(PATIENCE_SECONDS)


def processes_of(cluster):
    return [psutil.Process(ask(rank, "process_id")) for rank in cluster.ranks]


@pytest.fixture(scope="module")
def rank():
    with running(1) as (cluster, _):
        yield cluster.ranks[0]


def test_each_call_gets_its_own_reply_from_any_thread(rank):
    values = [bytes([number]) * (number % 5 * 100_000) for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda value: rank.call("echo", value), values))
    assert [reply.result(PATIENCE_SECONDS) for reply in replies] == values


def test_our_errors_come_back_as_themselves(rank):
    with pytest.raises(InvalidRequestError, match=r"^too long$") as caught:
        ask(rank, "fail", "ours")
    assert caught.value.field == "prompt"
    with pytest.raises(CheckpointError, match=r"^a\.bin lacks 3 bytes$"):
        ask(rank, "fail", "narrow")


def test_another_error_brings_its_traceback(rank):
    with pytest.raises(RankError, match=r"(?s)^ForeignError: this and that.*rank 0.*plain_rank\.py.*in fail"):
        ask(rank, "fail", "foreign")


def test_what_cannot_be_pickled_fails_one_call(rank):
    with pytest.raises(RankError, match="cannot be sent to rank 0"):
        ask(rank, "echo", threading.Lock())
    with pytest.raises(RankError, match="lambda"):
        ask(rank, "unpicklable")
    assert ask(rank, "echo", 1) == 1


def test_prints_reach_the_log_and_corrupt_no_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.stdout.write('from start-up')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with running(1) as (cluster, deaths):
        assert ask(cluster.ranks[0], "chatter") == "intact"
        cluster.ranks[0].call("exit", 1)
        deaths.get(timeout=PATIENCE_SECONDS)
    lines = capsys.readouterr().err.splitlines()
    for text in ("from start-up", "from Python: \u4f60\u597d", "from C: \ufffd", "from a child ''"):
        assert f"[rank 0] {text}" in lines


def test_the_working_folder_shadows_no_module(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with running(1) as (cluster, _):
        assert ask(cluster.ranks[0], "echo", 1) == 1


def test_a_death_fails_every_call_and_ends_the_other_ranks():
    with running() as (cluster, deaths):
        processes = processes_of(cluster)
        pending = [cluster.ranks[0].call("sleep"), cluster.ranks[1].call("exit", 7)]
        message = deaths.get(timeout=PATIENCE_SECONDS)
        where = f"process {processes[1].pid} on {socket.gethostname()}"
        assert message == f"Rank 1 ({where}) ended with exit code 7. Its last output:\n  last words"
        for reply in (*pending, cluster.ranks[0].call("echo", 1)):
            error = reply.exception(PATIENCE_SECONDS)
            assert (type(error), str(error)) == (EngineDeadError, message)
        assert survivors(processes) == []
    assert deaths.empty()


@on_posix
@pytest.mark.parametrize(
    ("name", "cause"), [("SIGKILL", "out of memory"), ("SIGSEGV", "Segmentation fault"), ("SIGUSR1", "")]
)
def test_an_idle_rank_s_death_names_the_signal(name, cause):
    with running(1) as (cluster, deaths):
        child = psutil.Process(ask(cluster.ranks[0], "start_child"))
        [process] = processes_of(cluster)
        if sys.platform == "linux":
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.Signals[name])
        message = deaths.get(timeout=PATIENCE_SECONDS)
        assert f"was killed by {name}" in message
        assert cause in message
        assert survivors([child]) == []


def test_a_rank_that_cannot_start_says_why(monkeypatch):
    with running(module="no_such_module") as (cluster, _), pytest.raises(EngineDeadError, match="'no_such_module'"):
        ask(cluster.ranks[1], "echo", 1)
    monkeypatch.setattr(sys, "executable", str(ROOT / "no-such-python"))
    with pytest.raises(ConfigurationError, match=r"Rank 0 could not be started with .*no-such-python"), running():
        pass


def test_closing_ends_a_rank_that_reads_nothing_and_is_no_death():
    with running() as (cluster, deaths):
        processes = processes_of(cluster)
        # Far more than a pipe holds.
        pending = [cluster.ranks[0].call("sleep"), cluster.ranks[0].call("echo", bytes(8 << 20))]
        # From a thread of the cluster's own.
        closed = threading.Event()
        cluster.ranks[1].call("echo", bytes(1 << 20)).add_done_callback(lambda _: (cluster.close(), closed.set()))
        assert closed.wait(PATIENCE_SECONDS)
        assert not any(map(is_running, processes))
        assert not Path(cluster.folder).exists()
        assert all(isinstance(reply.exception(0), EngineDeadError) for reply in pending)
    for thread in threading.enumerate():
        if thread.name == "octavo-rank-1":
            thread.join(PATIENCE_SECONDS)
            assert not thread.is_alive()
    assert deaths.empty()


@on_posix
@pytest.mark.slow
def test_a_rank_outlives_ctrl_c_sigterm_and_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:

        def start():
            cluster = Processes([RankAssignment(None, None, 1, 1)], print, MODULE)
            return cluster, *processes_of(cluster)

        cluster, process = pool.submit(start).result()
    try:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        # Longer than a rank gives itself once Linux has told it of its parent's end.
        time.sleep(3.5)
        assert ask(cluster.ranks[0], "echo", 1) == 1
    finally:
        cluster.close()


@on_linux
def test_every_thread_is_bound_before_the_rank_is_imported():
    processors = sorted(os.sched_getaffinity(0))
    cores = [(processors[0],), (processors[-1],)]
    with running(cores=cores) as (cluster, _):
        for rank, own in zip(cluster.ranks, cores, strict=True):
            assert set(map(tuple, ask(rank, "processors"))) == {own}


DRIVER = f"""
import os, sys, time
from octavo.executor.distributed.cluster import RankAssignment
from octavo.executor.distributed.processes import Processes

cluster = Processes([RankAssignment(None, None, 1, 3)] * 3, print, {MODULE!r})
ids = [rank.call("process_id").result() for rank in cluster.ranks] + [cluster.ranks[0].call("start_child").result()]
# A fork keeps the pipes open, and may not close what is its parent's.
if os.fork() == 0:
    cluster.close()
    print(cluster.folder, *ids, flush=True)
    sys.stdin.read()
    os._exit(0)
cluster.ranks[1].call("sleep")
cluster.ranks[2].call("hang_with_the_gil")
time.sleep(60)
"""


@on_linux
@pytest.mark.slow
def test_no_rank_outlives_a_killed_driver_whatever_it_is_doing():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = []
    with subprocess.Popen([sys.executable, "-c", DRIVER], cwd=ROOT, text=True, **pipes) as driver:
        try:
            folder, *ids = driver.stdout.readline().split()
            processes = [psutil.Process(int(process_id)) for process_id in ids]
            unseen = {"[rank 1] sleeping\n", "[rank 2] hanging\n"}
            while unseen:
                unseen.discard(next(driver.stderr))
            assert Path(folder).stat().st_mode & 0o777 == 0o700
            assert all(map(is_running, processes))
            driver.kill()
            assert survivors(processes) == []
            assert not Path(folder).exists()
        finally:
            driver.kill()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
