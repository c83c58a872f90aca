"""Messages between the driver and a rank. Each goes as bytes, so a failure to decode one leaves the pipe usable."""

from __future__ import annotations

import pickle
from typing import IO, cast

# Ends the line with which a rank takes over its standard output. Before it, Python's start-up may print anything.
GREETING = b"<octavo rank>\n"
# What a rank sends between its replies, to say that it has made progress. Its count of collectives follows, in digits.
PROGRESS = b"progress "


def write_message(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> bytes | None:
    """None once the other side has gone, even in the middle of a message."""
    try:
        return cast(bytes, pickle.load(pipe))
    except (EOFError, pickle.UnpicklingError):
        return None
