"""Where the ranks of a replica find each other, and the addresses on which they listen."""

from __future__ import annotations

import os
import secrets
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch

from octavo.common.logs import logger
from octavo.errors import ConfigurationError

# The driver limits every wait (`stalls.py`), since only it can tell a slow peer from a stuck one. So PyTorch's own
# limit is put out of the way, within the 31 bits in which some of its waits count milliseconds.
_TIMEOUT = timedelta(milliseconds=2**31 - 2**20)
# The store is open before anyone is told of it, so only a wrong address or a firewall takes this long.
_CONNECT_TIME = timedelta(seconds=60)
_ADDRESS_VARIABLE = "VLLM_HOST_IP"
_GLOO_VARIABLE, _NCCL_VARIABLE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
# Which names it has depends on how PyTorch was built.
_distributed: Any = torch.distributed

# NCCL comes back to the store, so it is served for as long as the rank's process lives.
_servers: list[object] = []


@dataclass(frozen=True)
class Rendezvous:
    """A file if all ranks are on one machine, and otherwise a host and a port."""

    path: str | None = None
    host: str = _LOOPBACK
    port: int = 0


def open_rendezvous(folder: str | None) -> Rendezvous:
    """Called in a replica's first rank. The folder must be private to the ranks."""
    if not _distributed.is_available():
        raise ConfigurationError("This PyTorch was built without torch.distributed, which a split model needs.")
    if folder is not None:
        for variable in filter(os.environ.get, (_GLOO_VARIABLE, _NCCL_VARIABLE)):
            logger.warning("%s has no effect, because ranks on one machine listen on loopback only", variable)
        return Rendezvous(os.path.join(folder, f"rendezvous-{secrets.token_hex(8)}"))
    host = _node_address()
    # Left to itself, the store would listen on every interface. PyTorch 2.5's libuv server cannot adopt a socket.
    listener = _listen(host)
    port = listener.getsockname()[1]
    _servers.append(
        _distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
        )
    )
    return Rendezvous(None, host, port)


class Connector:
    """Makes one rank's process groups. They are not registered with PyTorch, whose default group stays free."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.is_local = rendezvous.path is not None
        self._address = _LOOPBACK if self.is_local else _node_address()
        # A wrong address gets a clear error here, and an obscure one from gloo.
        _listen(self._address).close()
        self._store = _open_store(rendezvous)
        self._store.set_timeout(_TIMEOUT)

    def store(self, name: str) -> Any:
        return _distributed.PrefixStore(name, self._store)

    def gloo(self, name: str, rank: int, size: int) -> Any:
        gloo = _distributed.ProcessGroupGloo
        options = gloo._Options()
        # Its default is whatever the host's name resolves to.
        interface = None if self.is_local else os.environ.get(_GLOO_VARIABLE, "").partition(",")[0]
        options._devices = [
            gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=self._address)
        ]
        options._threads, options._timeout = 1, _TIMEOUT
        return gloo(self.store(f"gloo/{name}"), rank, size, options)

    def nccl(self, name: str, rank: int, size: int) -> Any:
        """It connects at its first use, on the GPU of the tensor that it is given."""
        if not _distributed.is_nccl_available():
            raise ConfigurationError(
                "This PyTorch has no NCCL, which a model split across GPUs needs. Use Linux or WSL, or --device cpu."
            )
        if (self.is_local or not os.environ.get(_NCCL_VARIABLE)) and (interface := _interface_of(self._address)):
            # Without the sign, it is a prefix.
            os.environ[_NCCL_VARIABLE] = f"={interface}"
        nccl = _distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _TIMEOUT
        return nccl(self.store(f"nccl/{name}"), rank, size, options)


def _open_store(rendezvous: Rendezvous) -> Any:
    if rendezvous.path is not None:
        return _distributed.FileStore(rendezvous.path)
    try:
        return _distributed.TCPStore(rendezvous.host, rendezvous.port, timeout=_CONNECT_TIME, use_libuv=False)
    except RuntimeError as error:
        raise ConfigurationError(
            f"A rank cannot reach the first one, at {rendezvous.host} port {rendezvous.port}. Let the nodes reach each "
            f"other on every port, and set {_ADDRESS_VARIABLE} on any node that has several addresses."
        ) from error


def _node_address() -> str:
    if address := os.environ.get(_ADDRESS_VARIABLE, "").strip():
        return address
    from ray.util import get_node_ip_address

    return str(get_node_ip_address())


def _listen(address: str) -> socket.socket:
    try:
        return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(
            f"A rank on {socket.gethostname()} cannot listen on {address!r} ({error.strerror}). "
            f"Set {_ADDRESS_VARIABLE} on each node to an address of that node, before Ray starts there."
        ) from None


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
