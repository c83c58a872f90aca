"""Reserves the server's address. It loads nothing heavy, so a busy port is reported at once."""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from octavo.errors import ConfigurationError


def reserve(host: str, port: int) -> socket.socket:
    """A socket that holds the address, and refuses connections until `listen` is called."""
    if not 0 <= port <= 65535:
        raise ConfigurationError(f"--port must be from 0 to 65535, but is {port}.")
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(
            f"Cannot find the host {host!r}: {error}. Set --host or OCTAVO_HOST to an address of this "
            "machine, with no scheme or port."
        ) from error
    # For a name such as localhost, IPv4 is what every client tries.
    family, kind, protocol, _, address = min(candidates, key=lambda entry: entry[0] != socket.AF_INET)
    reserved = None
    try:
        reserved = socket.socket(family, kind, protocol)
        try:
            # Without reuse if possible, which keeps a second server off the port while the model loads.
            reserved.bind(address)
        except OSError:
            _allow_reuse(reserved)
            reserved.bind(address)
    except OSError as error:
        if reserved is not None:
            reserved.close()
        raise _refusal(host, port, error) from error
    return reserved


@contextmanager
def reserve_path(path: str) -> Iterator[socket.socket]:
    """A Unix socket. It listens at once, since one that refuses connections passes for a dead server's."""
    if sys.platform == "win32":
        raise ConfigurationError("Windows has no Unix sockets. Use --host and --port in place of --uds.")
    with socket.socket(socket.AF_UNIX) as reserved:
        try:
            if Path(path).is_socket():
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    if probe.connect_ex(path) == errno.ECONNREFUSED:
                        os.unlink(path)
            reserved.bind(path)
            reserved.listen()
        except OSError as error:
            reason = "another server or a file is there" if error.errno == errno.EADDRINUSE else error
            raise ConfigurationError(f"Cannot listen on {path}: {reason}. Choose another --uds.") from error
        try:
            yield reserved
        finally:
            with suppress(OSError):
                os.unlink(path)


def listen(reserved: socket.socket, scheme: str = "http") -> str:
    """Start to take connections. Returns the server's URL."""
    if reserved.family not in (socket.AF_INET, socket.AF_INET6):
        return f"unix:{reserved.getsockname()}"
    host, port = reserved.getsockname()[:2]
    try:
        _allow_reuse(reserved)
        reserved.listen()
    except OSError as error:
        raise _refusal(host, port, error) from error
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _allow_reuse(reserved: socket.socket) -> None:
    """Lets a restarted server bind while its old connections linger. On Windows it would steal the port."""
    if sys.platform != "win32":
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def _refusal(host: str, port: int, error: OSError) -> ConfigurationError:
    if error.errno == errno.EADDRINUSE:
        return ConfigurationError(
            f"Port {port} on {host} is in use. Stop the program that holds it, or choose another with --port."
        )
    return ConfigurationError(
        f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
    )
