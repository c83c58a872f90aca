"""A tower's encodings, kept by the content of the image."""

from __future__ import annotations

from collections import OrderedDict
from weakref import WeakValueDictionary

import torch

from octavo.common.image_input import ImageInput
from octavo.errors import GenerationError
from octavo.models.vision.model import Tower


class EncodingCache:
    """Keeps the most recently used up to a limit. One that a caller still holds is found whatever the limit."""

    def __init__(self, tower: Tower, byte_limit: int) -> None:
        self._tower = tower
        self._free_bytes = self._byte_limit = byte_limit
        self._recent: OrderedDict[tuple[bytes, int], torch.Tensor] = OrderedDict()
        self._alive: WeakValueDictionary[tuple[bytes, int], torch.Tensor] = WeakValueDictionary()

    def get(self, image: ImageInput, piece: int) -> torch.Tensor:
        key = (image.digest, piece)
        encoding = self._alive.get(key)
        if encoding is None:
            # The KV cache has taken the GPU's free memory.
            encoding = self._tower.encode(image, piece).cpu()
            if not encoding.isfinite().all():
                raise GenerationError("the vision tower's output is not finite. Its weights may be damaged.")
            self._alive[key] = encoding
        if key in self._recent:
            self._recent.move_to_end(key)
        elif encoding.nbytes <= self._byte_limit:
            self._recent[key] = encoding
            self._free_bytes -= encoding.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._recent.popitem(last=False)[1].nbytes
        return encoding
