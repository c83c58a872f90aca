"""Memory that processes on one machine share, and that goes away with the last of them."""

from __future__ import annotations

import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

# The memory starts with its name, which proves that it is the right memory. The rest stays aligned.
_LABEL_BYTES = 64


@contextmanager
def create(size: int) -> Iterator[str]:
    """An address for `attach`, good inside the block. The memory is zeroed, and lasts while anyone is attached."""
    name, size = f"octavo-{secrets.token_hex(16)}", _LABEL_BYTES + size
    if sys.platform == "win32":
        with mmap.mmap(-1, size, tagname=name) as memory:
            memory.write(name.encode())
            yield f"{name} "
    else:
        with _open_file(name) as (descriptor, path), open(descriptor, "wb") as file:
            # Written out, because a page that cannot be had later is a SIGBUS.
            file.write(name.encode().ljust(size, b"\0"))
            file.flush()
            yield f"{name} {path}"


def attach(address: str, size: int) -> NDArray[np.uint8] | None:
    """None if it is out of this process's reach, as on another machine or in another container."""
    name, _, path = address.partition(" ")
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, _LABEL_BYTES + size, tagname=name)
        else:
            # On another machine, a stranger's file may be behind the same process id and descriptor.
            if name not in os.path.realpath(path):
                return None
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), _LABEL_BYTES + size)
    except OSError:
        return None
    return np.frombuffer(memory, np.uint8, offset=_LABEL_BYTES) if memory[: len(name)] == name.encode() else None


@contextmanager
def _open_file(name: str) -> Iterator[tuple[int, str]]:
    """A descriptor for the caller to close, and a path by which other processes can open it."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create(name)
        yield descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
        return
    # This one has a name, for the moment that the others take to attach.
    descriptor, path = tempfile.mkstemp(prefix=name, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    try:
        yield descriptor, path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
