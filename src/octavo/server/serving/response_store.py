"""Keeps responses in memory, for a while and within a size, so that later requests can go on from them."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from octavo.config.arguments import option
from octavo.config.validation import check_fields

# An entry's key and objects.
_ENTRY_BYTES = 512


@dataclass(kw_only=True)
class StoreOptions:
    enable_responses_store: bool = option(
        False, "Keep each reply of /v1/responses unless its request has store: false. Default: only with store: true."
    )
    responses_store_bytes: int = option(256 * 2**20, "The memory for kept responses. 0 keeps none.", minimum=0)
    responses_store_seconds: float = option(3600.0, "How long a response is kept.", minimum=1)

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class StoredResponse:
    """As JSON, whose size is known. `history` has every earlier item, so it needs no other entry."""

    history: bytes
    response: bytes

    @property
    def byte_count(self) -> int:
        return len(self.history) + len(self.response) + _ENTRY_BYTES


class ResponseStore:
    """Only the owner that put a response can reach it. The oldest go first. Safe to share between threads."""

    def __init__(self, options: StoreOptions, clock: Callable[[], float] = time.monotonic) -> None:
        self.options = options
        self._clock = clock
        self._lock = threading.Lock()
        # With the time at which each expires.
        self._entries: OrderedDict[tuple[bytes, str], tuple[float, StoredResponse]] = OrderedDict()
        self.byte_count = 0

    def put(self, owner: bytes, response_id: str, stored: StoredResponse) -> bool:
        """False if it is larger than the store."""
        if stored.byte_count > self.options.responses_store_bytes:
            return False
        with self._lock:
            self._entries[owner, response_id] = (self._clock() + self.options.responses_store_seconds, stored)
            self.byte_count += stored.byte_count
        self.evict()
        return True

    def get(self, owner: bytes, response_id: str) -> StoredResponse | None:
        self.evict()
        with self._lock:
            entry = self._entries.get((owner, response_id))
        return None if entry is None else entry[1]

    def delete(self, owner: bytes, response_id: str) -> bool:
        self.evict()
        with self._lock:
            if (entry := self._entries.pop((owner, response_id), None)) is not None:
                self.byte_count -= entry[1].byte_count
        return entry is not None

    def evict(self) -> None:
        """Drops what has expired, or no longer fits."""
        with self._lock:
            while self._entries:
                expiry, oldest = next(iter(self._entries.values()))
                if expiry > self._clock() and self.byte_count <= self.options.responses_store_bytes:
                    return
                self._entries.popitem(last=False)
                self.byte_count -= oldest.byte_count
