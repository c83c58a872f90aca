"""Sends uvicorn's log to Octavo's, without query strings and with the client's text escaped."""

from __future__ import annotations

import logging

from octavo.common.logs import logger
from octavo.server.listen_options import ListenOptions

_LONGEST_FIELD = 500
_TRACE = 5


def adopt_uvicorn_log(listening: ListenOptions) -> None:
    name = listening.uvicorn_log_level
    level = _TRACE if name == "trace" else logging.getLevelName(name.upper()) if name else logger.getEffectiveLevel()
    logging.getLogger("uvicorn").handlers = list(logger.handlers)
    for part in ("error", "access"):
        logging.getLogger(f"uvicorn.{part}").setLevel(level)
    access = logging.getLogger("uvicorn.access")
    # With no handler in reach, uvicorn does not even make the line.
    access.propagate = not listening.disable_uvicorn_access_log
    access.filters = [_AccessFilter(listening)]


class _AccessFilter(logging.Filter):
    def __init__(self, listening: ListenOptions) -> None:
        super().__init__()
        paths = [path.strip() for path in (listening.disable_access_log_for_endpoints or "").split(",")]
        self._quiet = {root + path for root in ("", listening.root_path or "") for path in paths if path}

    def filter(self, record: logging.LogRecord) -> bool:
        if not isinstance(record.args, tuple):
            return True
        client, method, target, *rest = record.args
        # No route reads a query, but some clients put their key there.
        path = str(target).partition("?")[0]
        # A proxy's X-Forwarded-For can be any text.
        record.args = (_as_text(str(client)), method, _as_text(path), *rest)
        return path not in self._quiet


def _as_text(field: str) -> str:
    return field[:_LONGEST_FIELD].encode("unicode_escape").decode().replace('"', "%22").replace(" ", "%20")
