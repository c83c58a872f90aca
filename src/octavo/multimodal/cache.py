"""Keeps the images that were preprocessed last."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass

from octavo.common.image_input import ImageInput


@dataclass(frozen=True)
class PreparedImage:
    # They take the place of one image token.
    token_ids: list[int]
    # Its start counts from the first of those.
    image: ImageInput


class ImageCache:
    """Safe to share between threads."""

    def __init__(self, max_bytes: float) -> None:
        self._free_bytes = self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, PreparedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> PreparedImage | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, entry: PreparedImage) -> None:
        with self._lock:
            if key in self._entries or entry.image.patches.nbytes > self._max_bytes:
                return
            self._entries[key] = entry
            self._free_bytes -= entry.image.patches.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._entries.popitem(last=False)[1].image.patches.nbytes
