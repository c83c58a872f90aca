"""What a family's processor does: it cuts an image into patches, and says which tokens represent it in a prompt."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from octavo.common.suggestions import did_you_mean

# Complete and checked, under the names that Transformers' processor takes in a call.
Settings = dict[str, Any]


class Patches(NamedTuple):
    # As in `ImageInput`.
    values: NDArray[np.float32]
    grid: tuple[int, ...]
    # Takes the place of the image token. It has the first of `row_tokens`, if there are any.
    text: str


class Processor(ABC):
    """Its constructor takes config.json and the stored settings of the image processor. It raises `ValueError`, as do
    the methods.
    """

    # Stands for an image in a prompt, and is replaced.
    image_token: str
    # What an encoding's rows take the place of, if that is another token. The first that the model has is used.
    row_tokens: tuple[str, ...] = ()
    # Newlines on both sides of an image.
    margin = ""
    # What a chat template writes for an image.
    placeholder: str
    # The checkpoint's own.
    settings: Settings
    # The pixels that one image token stands for.
    token_pixels: float

    @abstractmethod
    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        """`settings` with the changes of an `mm_processor_kwargs`."""

    @abstractmethod
    def largest_size(self, settings: Settings) -> int:
        """A measure of the largest image that these settings give, to compare them with others."""

    @abstractmethod
    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        """At least this many image tokens result, whichever way up the image is."""

    @abstractmethod
    def cut(self, image: Image.Image, settings: Settings) -> Patches: ...


class Pixels:
    """Resizes and normalises as Transformers' PIL back end does, to the bit. Importing that takes seconds."""

    def __init__(self, stored: Mapping[str, Any], **defaults: Any) -> None:
        values = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, **defaults}
        values |= {key: value for key, value in stored.items() if value is not None}
        self._resample = Image.Resampling(values["resample"])
        levels = (np.arange(256.0) * (values["rescale_factor"] if values["do_rescale"] else 1)).astype(np.float32)
        # [channels, levels]
        self._table = np.tile(levels, (3, 1))
        if values["do_normalize"]:
            mean, deviation = (np.array(values[key], np.float32).reshape(-1, 1) for key in ("image_mean", "image_std"))
            if not {len(mean), len(deviation)} <= {1, 3} or not deviation.all():
                raise ValueError("image_mean and image_std need a number for each colour, and image_std no 0")
            self._table = (self._table - mean) / deviation

    def read(self, image: Image.Image, height: int, width: int) -> NDArray[np.float32]:
        """[channels, height, width]"""
        levels = np.asarray(image.resize((width, height), self._resample))
        values = np.empty((3, height, width), np.float32)
        for channel, table in enumerate(self._table):
            values[channel] = table[levels[:, :, channel]]
        return values


def square_patches(tiles: NDArray[np.float32], patch: int) -> NDArray[np.float32]:
    """[tiles, channels, size, size] -> [patches, values]. A convolution leaves out a rim that fills no patch."""
    side = tiles.shape[-1] // patch
    squares = tiles[:, :, : side * patch, : side * patch].reshape(len(tiles), 3, side, patch, side, patch)
    return np.ascontiguousarray(squares.transpose(0, 2, 4, 1, 3, 5)).reshape(-1, 3 * patch * patch)


def require_same(name: str, stored: object, wanted: object) -> None:
    if stored != wanted:
        raise ValueError(f"its {name} is {stored!r}, but config.json needs {wanted!r}")


def require_known(values: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in values:
        if key not in known:
            hint = did_you_mean(str(key), known)
            raise ValueError(f"this model takes {', '.join(known)}, and not {reprlib.repr(key)}.{hint}")


def read_size(changes: Mapping[str, Any], edges: tuple[str, ...]) -> dict[str, int]:
    size = changes.get("size", {})
    if not isinstance(size, Mapping):
        raise ValueError(f'size must be a dict, such as {{"longest_edge": 1024}}, not {reprlib.repr(size)}.')
    require_known(size, edges)
    return {edge: positive(edge, value) for edge, value in size.items()}


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**40:
        raise ValueError(f"{name} must be a whole number of pixels above 0.")
    return int(value)
