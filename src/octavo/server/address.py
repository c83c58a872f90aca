"""Reserves the server's address. It loads nothing heavy, so a busy port is reported at once."""

from __future__ import annotations

import errno
import socket
import sys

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


def listen(reserved: socket.socket) -> str:
    """Start to take connections. Returns the server's URL."""
    host, port = reserved.getsockname()[:2]
    try:
        _allow_reuse(reserved)
        reserved.listen()
    except OSError as error:
        raise _refusal(host, port, error) from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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
