"""Octavo's log: short lines on standard error, unless the application has set up logging itself."""

from __future__ import annotations

import logging
import sys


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
