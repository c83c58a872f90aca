"""Turns the many ways in which libraries report a lack of memory, threads or disk into one plain error."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.config.machine import address_space_limit, describe_size
from octavo.errors import ConfigurationError, OctavoError

# PyTorch, safetensors and the dynamic loader say it only in words.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|can(no|')t allocate memory|not enough memory|out of memory"
    r"|failed to map segment|paging file is too small",
    re.IGNORECASE,
)
_NO_THREAD = re.compile(r"can't start new thread|^Resource temporarily unavailable")
_NO_SPACE = re.compile(r"No space left on device|quota exceeded|not enough space on the disk", re.IGNORECASE)
_SMALLER = "quantise the weights (--quantization int8 or int4), lower --kv-cache-memory-bytes, or take a smaller model"


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """For start-up. A shortage may come wrapped, such as in the error for a file that could not be mapped."""
    try:
        yield
    except ConfigurationError:
        raise
    except Exception as error:
        if (message := _describe(error)) is None:
            raise
        raise ConfigurationError(message) from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then what led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) == errno.ENOSPC or _says(error, _NO_SPACE)


def _describe(error: Exception) -> str | None:
    limit = address_space_limit()
    more = "Free some memory" if limit is None else f"Raise `ulimit -v` from its {describe_size(limit)}"
    for cause in causes(error):
        if type(cause).__name__ == "OutOfMemoryError" and "CUDA" in str(cause):
            return f"The GPU ran out of memory while the model was loading. Lower --gpu-memory-utilization, {_SMALLER}."
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM or _says(cause, _NO_MEMORY):
            return f"Memory ran out while the model was loading. {more}, {_SMALLER}."
        if isinstance(cause, RuntimeError) and _says(cause, _NO_THREAD):
            return f"A thread could not be started. {more}, raise the limit on processes, or lower --num-threads."
    if not isinstance(error, OSError):
        return None
    if is_disk_full(error) or error.errno == errno.EROFS or "No usable temporary directory" in str(error):
        return f"A disk is full or read-only ({error}). Free some space, or set TMPDIR to a folder that can be written."
    if error.filename is not None:
        return f"Cannot use {error.filename!r:.500}: {error.strerror}. Check the path and its permissions."
    return None


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    # Our own messages quote the user's names.
    return not isinstance(error, OctavoError) and pattern.search(str(error)) is not None
