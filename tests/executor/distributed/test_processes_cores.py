"""Sharing out the cores of made-up machines."""

import os

import pytest

from octavo.config.arguments import EngineArgs
from octavo.executor.distributed import processes
from octavo.executor.distributed.cores import CoreAllocation, allocate_cores
from octavo.ops import hardware
from tests.support.machines import T4, machine


@pytest.fixture
def root(tmp_path, monkeypatch):
    """8 cores, which alternate between two NUMA nodes. Processors n and n + 8 are the threads of core n."""
    for processor in range(16):
        folder, core = tmp_path / f"sys/devices/system/cpu/cpu{processor}", processor % 8
        (folder / f"node{core % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{core},{core + 8}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return tmp_path


def on(*cores, threads=None):
    return CoreAllocation((*cores, *(core + 8 for core in cores)), threads or len(cores))


@pytest.mark.parametrize(
    ("rank_count", "thread_count", "expected"),
    [
        (1, None, [on(*range(8))]),
        (2, None, [on(0, 2, 4, 6), on(1, 3, 5, 7)]),
        (3, None, [on(0, 2), on(4, 6), on(1, 3, 5, 7)]),
        (4, None, [on(0, 2), on(4, 6), on(1, 3), on(5, 7)]),
        (2, 1, [on(0, 2, 4, 6, threads=1), on(1, 3, 5, 7, threads=1)]),
    ],
)
def test_ranks_get_whole_cores_of_one_node(root, caplog, rank_count, thread_count, expected):
    assert allocate_cores(rank_count, thread_count, root) == expected
    assert not caplog.records


def test_only_allowed_processors_are_shared(root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6, 1, 3})
    assert [allocation.cores for allocation in allocate_cores(2, None, root)] == [(0, 2, 4, 6), (1, 3)]
    # The threads that were asked for count for more than the nodes.
    assert [allocation.cores for allocation in allocate_cores(2, 3, root)] == [(0, 2, 4), (1, 3, 6)]


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("4-7|0,1,8", [CoreAllocation((4, 5, 6, 7), 4), CoreAllocation((0, 1, 8), 2)]),
        ("0-3", [CoreAllocation((0, 2), 2), CoreAllocation((1, 3), 2)]),
        ("nobind", [CoreAllocation(None, 4)] * 2),
    ],
)
def test_ranks_follow_vllms_variable(root, monkeypatch, binding, expected):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", binding)
    assert allocate_cores(2, None, root) == expected


def test_a_quota_lowers_the_threads(root):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text("0::/\n")
    (root / "sys/fs/cgroup").mkdir(parents=True)
    (root / "sys/fs/cgroup/cpu.max").write_text("400000 100000\n")
    assert allocate_cores(2, None, root) == [on(0, 2, 4, 6, threads=2), on(1, 3, 5, 7, threads=2)]


@pytest.mark.parametrize(("rank_count", "thread_count"), [(9, None), (2, 5)])
def test_too_few_cores_are_shared_with_a_warning(root, caplog, rank_count, thread_count):
    assert allocate_cores(rank_count, thread_count, root) == [CoreAllocation(None, thread_count or 1)] * rank_count
    assert "threads on 8 cores" in caplog.text


def test_without_affinity_only_the_threads_are_shared(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 6)
    assert allocate_cores(2, None, tmp_path) == [CoreAllocation(None, 3)] * 2


@pytest.mark.parametrize(("device", "gpus"), [("auto", [0, 1]), ("cpu", [None, None])])
def test_each_rank_is_assigned_its_own_gpu(monkeypatch, device, gpus):
    monkeypatch.setattr(hardware, "read_environment", lambda: machine(T4, T4))
    monkeypatch.setattr(processes, "Processes", lambda assignments, on_death: assignments)
    assignments = processes.launch_processes(EngineArgs(model="any", device=device), 2, print)
    assert [(assignment.gpu, assignment.local_rank_count) for assignment in assignments] == [(gpu, 2) for gpu in gpus]
