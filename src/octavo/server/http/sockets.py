"""What the server asks of the operating system about its sockets."""

from __future__ import annotations

import socket
import struct
import sys
from contextlib import suppress

# A peer that has vanished from a silent connection is given up after two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
# macOS refuses a limit above its own, which it does not tell.
_WANTED_FILES = (65536, 10240)
# For imports, adapters and fetched images.
_SPARE_FILES = 256
# Where `tcpi_bytes_acked` lies in Linux's `tcp_info`.
_ACKNOWLEDGED = slice(120, 128)


def keep_alive(listener: socket.socket) -> None:
    """Its connections inherit the setting."""
    if listener.family in (socket.AF_INET, socket.AF_INET6):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            with suppress(AttributeError, OSError):
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def raise_open_file_limit() -> int:
    """Raises the soft limit on open files. Returns how many connections fit under it."""
    if sys.platform == "win32":
        return _WANTED_FILES[0]
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES[0]
    for wanted in _WANTED_FILES:
        raised = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return max(soft - _SPARE_FILES, soft // 2)


def count_unread_bytes(connection: socket.socket) -> int:
    """What the kernel still holds for the peer, or 0 where it does not tell."""
    if sys.platform == "linux":
        import fcntl
        import termios

        with suppress(OSError, ValueError):
            return int.from_bytes(fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def count_acknowledged_bytes(connection: socket.socket) -> int:
    """All that the peer has taken, or 0 where the kernel does not tell."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACKNOWLEDGED.stop)
            return int.from_bytes(facts[_ACKNOWLEDGED], sys.byteorder)
    return 0


def reset_on_close(connection: socket.socket) -> None:
    """Otherwise the kernel would keep megabytes for minutes, for a peer that does not read them."""
    no_lingering = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    with suppress(OSError, ValueError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_lingering)
