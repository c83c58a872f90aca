"""Joins this process to a Ray cluster, or starts one that only this machine can reach."""

from __future__ import annotations

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import read_ray_address

from octavo.common.logs import logger
from octavo.errors import ConfigurationError

_CONNECT_SECONDS = 5
_lock = threading.Lock()


def connect() -> None:
    """The connection lasts as long as the process, since other engines and the application may come to use it."""
    with _lock:
        if ray.util.client.ray.is_connected() or "://" in os.environ.get("RAY_ADDRESS", ""):
            raise ConfigurationError(
                "Octavo cannot run through Ray Client. Start it on a node of the cluster, with RAY_ADDRESS unset or "
                "set to the head's HOST:PORT."
            )
        if ray.is_initialized():
            return
        address = os.environ.get("RAY_ADDRESS") or read_ray_address() or "local"
        if address == "local":
            _keep_to_loopback()
            logger.info("starting a local Ray cluster")
        elif address != "auto":
            _check_head(address)
            logger.info("joining the Ray cluster at %s", address)
        connected: Future[None] = Future()
        threading.Thread(target=_hold_connection, args=(address, connected), name="octavo-ray", daemon=True).start()
        # On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
        while not wait([connected], 0.2).done:
            pass
        if error := connected.exception():
            action = "start a local Ray cluster" if address == "local" else f"join the Ray cluster at {address}"
            raise ConfigurationError(f"Cannot {action}: {error}") from error


def _hold_connection(address: str, connected: Future[None]) -> None:
    """Linux kills a local cluster when the thread that started it ends. Off the main one, Ray leaves SIGTERM alone."""
    try:
        with _without_dashboard_process():
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        sweeper = _start_sweeper() if address == "local" else None
    except BaseException as error:
        connected.set_exception(error)
        return
    connected.set_result(None)
    with sweeper or nullcontext():
        threading.Event().wait()


@contextmanager
def _without_dashboard_process() -> Iterator[None]:
    """With the dashboard and the statistics off, Ray still starts that process, which queries cloud metadata."""
    start = Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


def _start_sweeper() -> subprocess.Popen[bytes]:
    agents: list[psutil.Process] = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            agents += child.children() if child.name().startswith("raylet") else []
    command = [sys.executable, "-m", "octavo.executor.distributed.ray_sweeper", *(str(agent.pid) for agent in agents)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _keep_to_loopback() -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray swaps a loopback address that it is given for the machine's own, unless clusters are switched off as they are
    # on macOS. Its other processes read the variable; this one has read it already.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False


def _check_head(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ConfigurationError(f"RAY_ADDRESS must be HOST:PORT, auto or local, but is {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(
            f"No Ray cluster answers at {address}: {error}. Start one with `ray start --head`, correct RAY_ADDRESS, "
            "or set it to `local` for a cluster on this machine."
        ) from error
