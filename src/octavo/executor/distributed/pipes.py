"""Messages between the driver and a rank. Each has its length in front, so one that cannot be read spoils no other."""

from __future__ import annotations

from typing import IO

# Ends the line with which a rank takes over its standard output. Before it, Python's start-up may print anything.
GREETING = b"<octavo rank>\n"
# What a rank sends between its replies, to say that it has got on.
PROGRESS = b""
_LENGTH_BYTES = 8


def write_message(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> bytes | None:
    """None once the other side has gone, even in the middle of a message."""
    header = pipe.read(_LENGTH_BYTES)
    if len(header) < _LENGTH_BYTES:
        return None
    length = int.from_bytes(header, "little")
    message = pipe.read(length)
    return message if len(message) == length else None
