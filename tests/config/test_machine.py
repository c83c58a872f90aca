import sys
from types import SimpleNamespace

import psutil
import pytest

from octavo.config.machine import available_memory, obtainable_memory, usable_cores

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
}
# In a container, the cgroup's own folder is mounted at the top.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_cgroup_limits(tmp_path, files):
    write(tmp_path, files)
    assert available_memory(tmp_path) == 500
    assert usable_cores(tmp_path) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems enlarge their swap.")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 5000 + 300),
        ({"proc/spl/kstat/zfs/arcstats": "name type data\nc_min 4 100\nsize 4 900\n"}, 5000 + 800 + 300),
        (VERSION_2, 500 + 300),
        (VERSION_2 | {"sys/fs/cgroup/pod/memory.swap.max": "50", "sys/fs/cgroup/pod/memory.swap.current": "10"}, 540),
        (
            VERSION_1
            | {f"sys/fs/cgroup/memory/memory.memsw.{k}_in_bytes": v for k, v in [("limit", "1100"), ("usage", "700")]},
            600,
        ),
    ],
)
def test_swap_counts_as_far_as_the_cgroup_allows(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=300))
    write(tmp_path, files)
    assert obtainable_memory(tmp_path) == expected


def test_without_cgroups(tmp_path):
    assert available_memory(tmp_path) > 1 << 20
    assert usable_cores(tmp_path) >= 1
