"""Octavo's log: short lines on standard error, unless the application has set up logging itself."""

from __future__ import annotations

import logging
import sys
import traceback


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return
        prefix = "octavo" if record.levelno < logging.WARNING else f"octavo {record.levelname.lower()}"
        try:
            # Looked up on each line, because notebooks replace the stream.
            print(f"{prefix}: {self.format(record)}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


logger = logging.getLogger("octavo")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log_fault(error: BaseException) -> None:
    """An exception's message may quote a prompt, so only the level DEBUG shows it."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.error("A request failed on a fault in Octavo.", exc_info=error)
        return
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    traces = ["".join([*traceback.format_tb(link.__traceback__), type(link).__name__]) for link in reversed(chain)]
    logger.error("A request failed on a fault in Octavo. --log-level debug shows its message.\n%s", "\n".join(traces))
