"""Asks the Hugging Face Hub again when it says that it is busy."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub import get_session

from octavo.common.logs import logger

T = TypeVar("T")

_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_MAX_RETRIES = 5
_MAX_TOTAL_SECONDS = 300.0
_is_own_request = ContextVar("is_own_request", default=False)


class BusyError(Exception):
    """It is no error of the Hub's client, so the client neither catches it nor tries again."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"status {response.status_code}")
        self.response = response


def _raise_if_busy(response: Any) -> None:
    if _is_own_request.get() and response.status_code in _BUSY:
        raise BusyError(response)


@contextmanager
def raising_when_busy() -> Iterator[None]:
    """Left alone, the client retries only some requests, and waits for as long as the Hub asks, even for hours."""
    hooks = get_session().event_hooks["response"]
    if _raise_if_busy not in hooks:
        hooks.append(_raise_if_busy)
    token = _is_own_request.set(True)
    try:
        yield
    finally:
        _is_own_request.reset(token)


class Retries:
    """The requests for one repository, which share a limit on their waits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seconds_left = _MAX_TOTAL_SECONDS

    def run(self, request: Callable[[], T], *, may_wait: bool) -> T:
        count = 0
        while True:
            try:
                with raising_when_busy():
                    return request()
            except BusyError as error:
                asked = _asked_seconds(error.response.headers)
                seconds = 2.0**count if asked is None else max(asked, 1.0)
                if not may_wait or count == _MAX_RETRIES or seconds > self._seconds_left:
                    raise
                logger.warning("the Hub is busy (%s), so %s is asked for again in %.0f s", error, self._name, seconds)
            count += 1
            self._seconds_left -= seconds
            time.sleep(seconds)


def _asked_seconds(headers: Mapping[str, str]) -> float | None:
    """Retry-After holds seconds or a date. The Hub's RateLimit has the requests left, and the seconds to the next."""
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    limit = re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))
    return float(limit[1]) if limit else None
