"""Keeps earlier replies as a source of drafts.

The speed of an answer shows whether its drafts were right, so a reply serves only requests of its own scope: those with
the same `cache_salt` and API key.
"""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Callable

# Each is a token, in up to four bytes. The first limit also bounds the time of a search.
_MOST_IN_SCOPE, _MOST_IN_ALL = 32_768, 2**21
_MOST_SCOPES = 4096
_MOST_REPLIES = 64
_LIFETIME_SECONDS = 3600.0


class EarlierReplies:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each with the time at which it expires. The scope that has gone longest without a reply comes first.
        self._scopes: OrderedDict[bytes, deque[tuple[float, str]]] = OrderedDict()
        self.token_count = 0

    def read(self, scope: bytes) -> str:
        now = self._clock()
        return "".join(text for expiry, text in self._scopes.get(scope, ()) if expiry > now)

    def add(self, scope: bytes, text: str) -> None:
        now, replies = self._clock(), self._scopes.setdefault(scope, deque())
        self._scopes.move_to_end(scope)
        replies.append((now + _LIFETIME_SECONDS, text[-_MOST_IN_SCOPE:]))
        self.token_count += len(replies[-1][1])
        while len(replies) > _MOST_REPLIES or _count_tokens(replies) > _MOST_IN_SCOPE:
            self.token_count -= len(replies.popleft()[1])
        while self.token_count > _MOST_IN_ALL or len(self._scopes) > _MOST_SCOPES or self._has_expired_scope(now):
            self.token_count -= _count_tokens(self._scopes.popitem(last=False)[1])

    def _has_expired_scope(self, now: float) -> bool:
        return next(iter(self._scopes.values()))[-1][0] <= now


def _count_tokens(replies: deque[tuple[float, str]]) -> int:
    return sum(len(text) for _, text in replies)
