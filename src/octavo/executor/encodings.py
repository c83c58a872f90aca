"""A tower's encodings, finished or under way, kept by the content of the image."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch

from octavo.common.image_input import ImageInput
from octavo.common.logs import logger
from octavo.errors import GenerationError
from octavo.models.vision.encoder import Slices
from octavo.models.vision.model import Tower


class Encoding:
    """Of one piece of an image. Its working memory goes with it, once no sequence holds it."""

    def __init__(self, image: ImageInput, piece: int) -> None:
        self.key = (image.digest, piece)
        self.patch_count = len(image.patches) // image.grid[0]
        # Until it is done.
        self.image: ImageInput | None = image
        # While it is under way.
        self.slices: Slices | None = None
        self.last_turn = 0
        self.values: torch.Tensor | None = None
        self.error: str | None = None

    @property
    def is_done(self) -> bool:
        return self.image is None


class EncodingCache:
    """Keeps the most recently used up to a limit. One that a caller still holds is found whatever the limit."""

    def __init__(self, tower: Tower, byte_limit: int, slice_work: float, *, is_alone: bool) -> None:
        self._tower = tower
        self._free_bytes = self._byte_limit = byte_limit
        self._slice_work = slice_work
        # A fault of one rank alone has left its peers waiting in the tower, and nothing can go on.
        self._tolerated = Exception if is_alone else GenerationError
        self._recent: OrderedDict[tuple[bytes, int], Encoding] = OrderedDict()
        self._alive: WeakValueDictionary[tuple[bytes, int], Encoding] = WeakValueDictionary()
        self._turn = 0

    def find(self, image: ImageInput, piece: int) -> Encoding:
        """It does no work, so the encoding may not be done."""
        encoding = self._alive.setdefault((image.digest, piece), Encoding(image, piece))
        if encoding.key in self._recent:
            self._recent.move_to_end(encoding.key)
        return encoding

    def finish(self, encoding: Encoding) -> None:
        while not encoding.is_done:
            self._do_slice(encoding)

    def advance(self, wanted: Sequence[Encoding], work: float) -> int:
        """Does one slice, and more while they fit the work. Returns the work done.

        Encodings start in order, and those under way take turns. One starts beside others only if it is at most half
        their size. So a small image does not wait for a large one, and all take at most twice the memory of one.
        """
        spent = last = 0
        while spent + last <= work and (wanted := [encoding for encoding in wanted if not encoding.is_done]):
            started = [encoding for encoding in wanted if encoding.slices is not None]
            most = min((encoding.patch_count // 2 for encoding in started), default=wanted[0].patch_count)
            started += [encoding for encoding in wanted if encoding.patch_count <= most][:1]
            last = self._do_slice(min(started, key=lambda encoding: encoding.last_turn))
            spent += last
        return spent

    def _do_slice(self, encoding: Encoding) -> int:
        assert encoding.image is not None
        self._turn = encoding.last_turn = self._turn + 1
        try:
            encoding.slices = encoding.slices or self._tower.encode(encoding.image, encoding.key[1], self._slice_work)
            return next(encoding.slices)
        except StopIteration as end:
            encoding.values = end.value.cpu()
            if not encoding.values.sum().isfinite():
                encoding.error = "the vision tower's output is not finite. Its weights may be damaged."
        except self._tolerated as error:
            encoding.error = str(error)
            if not isinstance(error, GenerationError):
                logger.exception("Encoding an image failed.")
                encoding.error = f"{type(error).__name__}: {error}"
        encoding.image = encoding.slices = None
        if encoding.error is None:
            self._keep(encoding)
        else:
            # A later request tries again.
            del self._alive[encoding.key]
        return 0

    def _keep(self, encoding: Encoding) -> None:
        if _size(encoding) <= self._byte_limit:
            self._recent[encoding.key] = encoding
            self._free_bytes -= _size(encoding)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._recent.popitem(last=False)[1])


def _size(encoding: Encoding) -> int:
    assert encoding.values is not None
    return encoding.values.nbytes
