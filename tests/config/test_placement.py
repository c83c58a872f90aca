"""Threads on made-up sysfs trees, which follow the numbering of real machines."""

import os
import sys
from itertools import groupby

import pytest

from octavo.config import topology
from octavo.config.placement import default_thread_count, describe_cores, place_threads
from octavo.config.topology import BINDING_VARIABLE, read_cores

FREE = (-1, set())


def span(*ends):
    return {number for first, last in zip(ends[::2], ends[1::2], strict=True) for number in range(first, last + 1)}


def cores(firsts, sibling=0, node=0, capacity=None, has_l3=True):
    return [((first, first + sibling) if sibling else (first,), node, capacity, has_l3) for first in firsts]


# Each has its cores, and Intel's list of small ones.
MACHINES = {
    "Ryzen 9 7950X": (cores(range(16), 16, capacity=1024), None),
    "2 EPYC 7543": (cores(range(32), 64) + cores(range(32, 64), 64, node=1), None),
    # Some firmware numbers the sockets' cores in turn.
    "2 Xeon 4210": (cores(range(0, 20, 2), 20) + cores(range(1, 20, 2), 20, node=1), None),
    "EPYC 7302, 4 nodes": ([core for n in range(4) for core in cores(range(4 * n, 4 * n + 4), 16, node=n)], None),
    "Core i9-13900K": (cores(range(0, 16, 2), 1) + cores(range(16, 32)), "16-31"),
    "Core Ultra 7 155H": (cores(range(0, 12, 2), 1) + cores(range(12, 20)) + cores((20, 21), has_l3=False), "12-21"),
    "RK3588": (cores(range(4), capacity=414) + cores(range(4, 8), capacity=1024), None),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv(BINDING_VARIABLE, raising=False)

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def make(name, affinity=None, quota=None):
        own, small = MACHINES[name]
        for processors, node, capacity, has_l3 in own:
            for processor in processors:
                folder = f"sys/devices/system/cpu/cpu{processor}"
                write(f"{folder}/topology/thread_siblings_list", ",".join(map(str, processors)))
                (tmp_path / f"{folder}/node{node}").mkdir()
                write(f"{folder}/cache/index{2 + has_l3}/level", 2 + has_l3)
                if capacity:
                    write(f"{folder}/cpu_capacity", capacity)
        if small:
            write("sys/devices/cpu_atom/cpus", small)
        if quota:
            write("proc/self/cgroup", "0::/")
            write("sys/fs/cgroup/cpu.max", f"{quota}00000 100000")
        allowed = affinity or {processor for core in own for processor in core[0]}
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
        return tmp_path

    return make


def runs(root, thread_count=None):
    """(threads, node, processors) for each run of threads that share a place."""
    places = place_threads(thread_count or default_thread_count(root), root)
    return [(len(list(same)), place.node, set(place.processors)) for place, same in groupby(places)]


@pytest.mark.parametrize(
    ("name", "thread_count", "expected"),
    [
        ("Ryzen 9 7950X", None, [(16, *FREE)]),
        ("2 EPYC 7543", None, [(32, 0, span(0, 31, 64, 95)), (32, 1, span(32, 63, 96, 127))]),
        ("2 Xeon 4210", 10, [(5, 0, set(range(0, 40, 2))), (5, 1, set(range(1, 40, 2)))]),
        ("2 Xeon 4210", 40, [(20, 0, set(range(0, 40, 2))), (20, 1, set(range(1, 40, 2)))]),
        ("2 Xeon 4210", 4, [(4, *FREE)]),
        ("EPYC 7302, 4 nodes", None, [(4, n, span(4 * n, 4 * n + 3, 4 * n + 16, 4 * n + 19)) for n in range(4)]),
        ("Core i9-13900K", None, [(8, -1, span(0, 15)), (16, -1, span(16, 31))]),
        # Two such engines must not both be held on the 8 fast cores.
        ("Core i9-13900K", 8, [(8, *FREE)]),
        ("Core Ultra 7 155H", None, [(6, -1, span(0, 11)), (8, -1, span(12, 19))]),
        ("Core Ultra 7 155H", 16, [(6, -1, span(0, 11)), (8, -1, span(12, 19)), (2, -1, span(20, 21))]),
        ("RK3588", None, [(4, -1, span(4, 7))]),
        ("RK3588", 6, [(6, *FREE)]),
    ],
)
def test_threads_follow_the_topology(machine, name, thread_count, expected):
    assert runs(machine(name), thread_count) == expected


@pytest.mark.parametrize(
    ("name", "limits", "expected"),
    [
        ("2 Xeon 4210", {"affinity": set(range(1, 40, 2))}, [(10, *FREE)]),
        ("2 Xeon 4210", {"affinity": {0, 2, 4, 6, 1, 3}}, [(4, 0, {0, 2, 4, 6}), (2, 1, {1, 3})]),
        ("2 Xeon 4210", {"quota": 4}, [(4, *FREE)]),
        ("RK3588", {"affinity": span(0, 3)}, [(4, *FREE)]),
        ("Core Ultra 7 155H", {"affinity": {20, 21}}, [(2, *FREE)]),
    ],
)
def test_the_users_limits_go_first(machine, name, limits, expected):
    assert runs(machine(name, **limits)) == expected


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        ("nobind", [(16, *FREE)]),
        ("0-2,16, 99", [(3, -1, {0, 1, 2, 16})]),
        ("0-3|4-7", [(4, 0, span(0, 3)), (4, 1, span(4, 7))]),
    ],
)
def test_vllms_variable_is_followed(machine, monkeypatch, caplog, binding, expected):
    root = machine("EPYC 7302, 4 nodes")
    monkeypatch.setenv(BINDING_VARIABLE, binding)
    assert runs(root) == expected
    assert not caplog.records


@pytest.mark.parametrize("binding", ["0-3|x", "64-71", "7-0"])
def test_a_useless_variable_gets_one_warning(machine, monkeypatch, caplog, binding):
    root = machine("RK3588")
    monkeypatch.setenv(BINDING_VARIABLE, binding)
    assert runs(root) == [(4, -1, span(4, 7))]
    assert caplog.text.count("has no effect") == 1


@pytest.mark.parametrize(("levels", "expected"), [([(b"Performance", 10), (b"Efficiency", 4)], 10), ([], 14)])
def test_a_mac_leaves_out_its_efficiency_cores(monkeypatch, tmp_path, levels, expected):
    keys = {"hw.nperflevels": len(levels).to_bytes(4, sys.byteorder)} if levels else {}
    for level, (name, count) in enumerate(levels):
        keys[f"hw.perflevel{level}.name"] = name + b"\0"
        keys[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, sys.byteorder)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 14)
    monkeypatch.setattr(topology, "_sysctl", lambda name: keys.get(name, b""))
    assert runs(tmp_path) == [(expected, *FREE)]


def test_cores_are_described(machine):
    assert describe_cores(read_cores(machine("Core Ultra 7 155H"))) == "8 efficiency cores, 2 low-power cores"
