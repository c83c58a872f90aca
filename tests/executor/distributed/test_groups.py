"""Links over real sockets and shared memory. Every address here is this machine's loopback."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from datetime import timedelta
from functools import reduce
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from octavo.config.rank import ParallelRank, parallel_ranks
from octavo.errors import ConfigurationError
from octavo.executor.distributed import groups, shared_memory
from octavo.executor.distributed import rendezvous as rendezvous_module
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.reference.backend import ReferenceOps
from tests.support.ops import run
from tests.support.ranks import in_threads

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and all of 127/8 on loopback")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    for variable in ("OCTAVO_SHARED_MEMORY", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "")
    monkeypatch.setattr(rendezvous_module, "_servers", [])


def join_all(folder, tensor_size, stage_count=1):
    rendezvous = pickle.loads(pickle.dumps(groups.open_rendezvous(folder and str(folder))))
    return in_threads(
        lambda parallel_rank: groups.join(rendezvous, parallel_rank, CPU), parallel_ranks(tensor_size, stage_count)
    )


def listeners(process):
    return {entry.laddr for entry in process.net_connections() if entry.status == psutil.CONN_LISTEN}


def test_a_lone_rank_has_no_links(tmp_path):
    assert join_all(tmp_path, 1) == [groups.Links(None, None)]


@pytest.mark.parametrize("way", ["shared memory", "network", "reference"])
def test_every_way_gives_the_same_bits(tmp_path, monkeypatch, way):
    monkeypatch.setenv("OCTAVO_SHARED_MEMORY", "0" if way == "network" else "1")
    tables, widths = [torch.randn(3, rows, 960) for rows in (0, 1, 300)], [500, 0, 460]

    def rank(links):
        group = links.tensor
        assert (group.shared_memory is None) == (way == "network")
        ops = ReferenceOps() if way == "reference" else CpuOps(_native.usable_instruction_sets()[0], 1)
        for parts in tables:
            total = run(ops, lambda ops: ops.sum_over(group), parts[group.rank])
            assert torch.equal(total, reduce(torch.add, parts))
            own = total.split(widths, 1)[group.rank]
            assert torch.equal(run(ops, lambda ops: ops.join_columns(group, widths), own), total)

    in_threads(rank, join_all(tmp_path, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_are_rounded_once(tmp_path, dtype):
    parts = torch.randn(3, 4, 100).to(dtype)
    for total in in_threads(lambda links: links.tensor.sum(parts[links.tensor.rank]), join_all(tmp_path, 3)):
        assert torch.equal(total, reduce(torch.add, parts.float()).to(dtype))


def test_the_calls_for_gpus_work_on_a_process_group(tmp_path):
    rendezvous, parts = groups.open_rendezvous(str(tmp_path)), torch.randn(2, 5, 8)

    def rank(number):
        group = groups.GpuGroup(rendezvous_module.Connector(rendezvous).gloo("gpus", number, 2), number, 2)
        assert group.sum(torch.zeros(0, 8)).shape == (0, 8)
        assert torch.equal(group.sum(parts[number].clone().T), parts.sum(0).T)
        assert torch.equal(group.join_columns(parts[0].split([5, 3], 1)[number], [5, 3]), parts[0])
        with pytest.raises(ValueError, match="has 8 columns"):
            group.join_columns(parts[0], [5, 3])

    in_threads(rank, range(2))


def test_one_rank_out_of_reach_puts_all_on_the_network(tmp_path, monkeypatch, caplog):
    attach, turn = shared_memory.attach, threading.Semaphore(2)
    monkeypatch.setattr(shared_memory, "attach", lambda *given: attach(*given) if turn.acquire(False) else None)
    assert [links.tensor.shared_memory for links in join_all(tmp_path, 3)] == [None] * 3
    assert caplog.text.count("cannot share memory") == 1


@linux_only
def test_a_strangers_file_is_not_taken_for_the_shared_memory(tmp_path):
    with shared_memory.create(128) as address, open(tmp_path / "other", "w+b") as other:
        name = address.split()[0]
        other.write(name.encode().ljust(4096, b"\0"))
        other.flush()
        assert shared_memory.attach(f"{name} /proc/{os.getpid()}/fd/{other.fileno()}", 128) is None
        assert not shared_memory.attach(address, 128).any()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has a way of its own")
def test_memory_is_shared_without_memfd_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with shared_memory.create(128) as address:
        first, second = shared_memory.attach(address, 128), shared_memory.attach(address, 128)
    first[127] = 7
    assert second[127] == 7
    assert not os.path.exists(address.partition(" ")[2])
    assert shared_memory.attach(address, 128) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stage_sends_without_waiting_for_the_next(tmp_path, dtype):
    links = [each.stages for each in join_all(tmp_path, 2, 3)]
    # The first is more than a socket's buffers hold.
    steps = [(torch.randn(2, rows, 1024).to(dtype), np.arange(3 * rows, dtype=np.int32)) for rows in (2100, 0, 1)] * 2

    def one_thread_for_all(steps):
        for rank in range(2):
            for tables, positions in steps:
                table, own = tables[rank].clone(), positions + rank
                links[rank].send(table, own)
                table[:], own[:] = 0, 0
        for number in range(2, 6):
            for tables, positions in steps:
                table, received = links[number].receive(tables.shape[1], 1024, len(positions), dtype)
                assert torch.equal(table, tables[number % 2])
                assert received.dtype == np.int32 and np.array_equal(received, positions + number % 2)
                if number < 4:
                    links[number].send(table, received)

    for start in (0, 3):
        in_threads(one_thread_for_all, [steps[start : start + 3]])
    assert all(len(link._sends) <= 3 for link in links)


@linux_only
@pytest.mark.parametrize("source", ["variable", "ray"])
def test_nodes_listen_on_their_own_address_alone(monkeypatch, source):
    monkeypatch.setitem(sys.modules, "ray.util", SimpleNamespace(get_node_ip_address=lambda: "127.0.0.3"))
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2" if source == "variable" else "")
    before = listeners(psutil.Process())
    links = join_all(None, 2, 2)
    opened = listeners(psutil.Process()) - before
    assert {address.ip for address in opened} == {"127.0.0.2" if source == "variable" else "127.0.0.3"}
    assert in_threads(lambda each: each.tensor.sum(torch.ones(1, 1)).item(), links) == [2] * 4
    assert all(each.tensor.shared_memory is not None for each in links)


def test_bad_settings_get_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_SHARED_MEMORY", "off")
    with pytest.raises(ConfigurationError, match="must be 0 or 1"):
        join_all(tmp_path, 2)

    def refuse(*arguments, **keywords):
        raise OSError(99, "Cannot assign requested address")

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(ConfigurationError, match=r"cannot listen on .*VLLM_HOST_IP"):
        groups.open_rendezvous(None)


def test_a_store_out_of_reach_is_an_error_and_no_hang(monkeypatch):
    monkeypatch.setattr(rendezvous_module, "_CONNECT_TIME", timedelta(seconds=0.1))
    with socket.socket() as deaf, pytest.raises(ConfigurationError, match="cannot reach the first"):
        deaf.bind(("127.0.0.1", 0))
        groups.join(groups.Rendezvous(None, *deaf.getsockname()), ParallelRank(1, 2), CPU)


@linux_only
@pytest.mark.parametrize(
    ("is_local", "given", "used"), [(True, "eth9", "=lo"), (False, "eth9", "eth9"), (False, "", "=lo")]
)
def test_nccl_is_told_its_interface(tmp_path, monkeypatch, caplog, is_local, given, used):
    class Nccl:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.seen = (os.environ["NCCL_SOCKET_IFNAME"], options._timeout > timedelta(days=1))

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    connector = rendezvous_module.Connector(groups.open_rendezvous(str(tmp_path) if is_local else None))
    assert ("NCCL_SOCKET_IFNAME has no effect" in caplog.text) == is_local
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    with pytest.raises(ConfigurationError, match="no NCCL"):
        connector.nccl("group", 0, 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert connector.nccl("group", 0, 2).seen == (used, True)


SECOND_RANK = """
import sys, torch
from octavo.config.rank import ParallelRank
from octavo.executor.distributed import groups
from octavo.ops.cpu.backend import CpuOps

group = groups.join(groups.Rendezvous(sys.argv[1]), ParallelRank(1, 2), torch.device("cpu")).tensor
ops = CpuOps("portable", 1)
ops.sum_over(group)(ops.from_tensor(torch.arange(300_000.0).view(300, -1)))
sys.stdin.read()
"""


@linux_only
@pytest.mark.slow
def test_processes_share_memory_that_has_no_file_and_listen_on_loopback(tmp_path):
    rendezvous, table = groups.open_rendezvous(str(tmp_path)), torch.arange(300_000.0).view(300, -1)

    def first_rank(parallel_rank):
        group = groups.join(rendezvous, parallel_rank, CPU).tensor
        return group, run(CpuOps("portable", 1), lambda ops: ops.sum_over(group), table)

    with subprocess.Popen([sys.executable, "-c", SECOND_RANK, rendezvous.path], stdin=subprocess.PIPE) as child:
        try:
            ((group, total),) = in_threads(first_rank, [ParallelRank(0, 2)])
            assert group.shared_memory is not None and torch.equal(total, 2 * table)
            process = psutil.Process(child.pid)
            assert {address.ip for address in listeners(process)} == {"127.0.0.1"}
            (mapped,) = (entry.path for entry in process.memory_maps() if "octavo-" in os.path.basename(entry.path))
        finally:
            child.kill()
    name = mapped[mapped.index("octavo-") :][:39]
    assert not [entry for top in ("/dev/shm", tempfile.gettempdir()) for entry in os.listdir(top) if name in entry]
    with pytest.raises(RuntimeError):
        in_threads(group.sum, [table])
