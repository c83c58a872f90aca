"""Hosts on one machine: network namespaces that are joined by a veth pair, and have no route to anything else."""

import ctypes
import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @contextmanager
    def entered(self):
        """Moves this thread into the host. The sockets, threads and processes that it makes there stay there."""
        with open("/proc/thread-self/ns/net") as outside, open(f"/var/run/netns/{self.name}") as inside:
            _set_namespace(inside)
            try:
                yield
            finally:
                _set_namespace(outside)

    def processes(self):
        """Only the test starts anything in its namespaces, so all of these are its own."""
        found = []
        for pid in {int(word) for word in _ip("netns", "pids", self.name).split()} - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def kill(self):
        while processes := self.processes():
            # Stopped first, so that none lives to report the end of another.
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        end(process)
            time.sleep(0.05)

    def set_link(self, state):
        _ip("-n", self.name, "link", "set", "wire", state)


@contextmanager
def joined_hosts():
    """Yields two hosts, and in the end kills what runs on them. Skips the test where they cannot be made."""
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need Linux and the `ip` command of iproute2")
    # These addresses are reserved for documentation.
    first, second = hosts = [Host(f"octavo-{secrets.token_hex(4)}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as cleanup:
        try:
            for host in hosts:
                _ip("netns", "add", host.name)
                cleanup.callback(_ip, "netns", "delete", host.name)
                cleanup.callback(host.kill)
            _ip("-n", first.name, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second.name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces, which takes root: {error.stderr.strip()}")
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/30", "dev", "wire")
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.set_link("up")
            assert [route.split()[0] for route in _ip("-n", host.name, "route").splitlines()] == ["192.0.2.0/30"]
        yield first, second


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def _set_namespace(file):
    # os.setns came with Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
