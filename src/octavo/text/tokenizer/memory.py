"""The tokenizers library ends the process when an allocation fails, so large jobs first make sure of their memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.config.machine import address_space_left, describe_size, obtainable_memory
from octavo.errors import InvalidRequestError

# Smaller jobs fit in what the allocator holds anyway.
_SMALL_BYTES = 2**23
# glibc maps a thread's heap in steps of this size.
_SPARE_BYTES = 2**26

_changed = threading.Condition()
_reserved: list[int] = []


@contextmanager
def reserving(byte_count: int) -> Iterator[None]:
    """Waits for other jobs if the memory is not enough for all, and refuses a job that does not fit alone."""
    if byte_count <= _SMALL_BYTES:
        yield
        return
    with _changed:
        while (left := _memory_left()) < sum(_reserved) + byte_count + _SPARE_BYTES:
            if not _reserved:
                raise InvalidRequestError(
                    f"The tokenizer may need {describe_size(byte_count + _SPARE_BYTES)} for this text, and the process "
                    f"has {describe_size(left)} left. Shorten the text, or give the process more memory."
                )
            _changed.wait()
        _reserved.append(byte_count)
    try:
        yield
    finally:
        with _changed:
            _reserved.remove(byte_count)
            _changed.notify_all()


def _memory_left() -> int:
    address_space = address_space_left()
    return int(min(obtainable_memory(), math.inf if address_space is None else address_space))
