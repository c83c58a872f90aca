"""How each model family cuts an image into patches, and which tokens represent it in a prompt."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Protocol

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
    # Takes the place of the image token.
    text: str


class Processor(Protocol):
    """Its constructor and its methods raise `ValueError`."""

    image_token: str
    # What a chat template writes for an image.
    placeholder: str
    # The checkpoint's own.
    settings: Settings
    # The pixels that one image token stands for.
    token_pixels: float

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        """`settings` with the changes of an `mm_processor_kwargs`."""

    def largest_size(self, settings: Settings) -> int:
        """A measure of the largest image that these settings give, to compare them with others."""

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        """At least this many image tokens result, whichever way up the image is."""

    def cut(self, image: Image.Image, settings: Settings) -> Patches: ...


class QwenProcessor:
    image_token = "<|image_pad|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, config: Mapping[str, Any], stored: dict[str, Any]) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        self._processor: Any = Qwen2VLImageProcessorPil.from_dict(stored)
        vision = config.get("vision_config") or {}
        _require_same("patch_size", self._processor.patch_size, vision.get("patch_size", 14))
        _require_same("merge_size", self._processor.merge_size, vision.get("spatial_merge_size", 2))
        _require_same("temporal_patch_size", self._processor.temporal_patch_size, vision.get("temporal_patch_size", 2))
        self._merged = int(self._processor.merge_size**2)
        self.token_pixels: float = self._merged * self._processor.patch_size**2
        edges = ("shortest_edge", "longest_edge")
        self.settings: Settings = {"size": {edge: _positive(edge, self._processor.size[edge]) for edge in edges}}

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        # fps concerns only videos, and vLLM's examples pass it with images too.
        _require_known(changes, ("min_pixels", "max_pixels", "size", "fps"))
        given = _read_size(changes, ("shortest_edge", "longest_edge"))
        for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if name in changes:
                given[edge] = _positive(name, changes[name])
        size = settings["size"] | given
        if given.get("shortest_edge", 0) > size["longest_edge"]:
            raise ValueError(f"min_pixels must be at most max_pixels, which is {size['longest_edge']}.")
        return {"size": size}

    def largest_size(self, settings: Settings) -> int:
        return int(settings["size"]["longest_edge"])

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        return int(self._processor.get_number_of_image_patches(height, width, dict(settings))) // self._merged

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        result = self._processor(images=[image], **settings)
        grid = tuple(map(int, result["image_grid_thw"][0]))
        values = np.ascontiguousarray(result["pixel_values"], np.float32)
        return Patches(values, grid, self.image_token * (math.prod(grid) // self._merged))


class IdeficsProcessor:
    image_token = placeholder = "<image>"
    _FRAME = "<fake_token_around_image>"

    def __init__(self, config: Mapping[str, Any], stored: dict[str, Any]) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._processor: Any = Idefics3ImageProcessorPil.from_dict(stored)
        vision = config.get("vision_config") or {}
        self._tile = _positive("max_image_size", self._processor.max_image_size["longest_edge"])
        self._patch = int(vision.get("patch_size", 32))
        _require_same("max_image_size", self._tile, vision.get("image_size", 224))
        self._tile_tokens = int((self._tile // self._patch) ** 2 // config.get("scale_factor", 2) ** 2)
        self.token_pixels = self._tile**2 / self._tile_tokens
        self.settings: Settings = {
            "size": {"longest_edge": _positive("longest_edge", self._processor.size["longest_edge"])},
            "do_image_splitting": bool(self._processor.do_image_splitting),
        }

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        _require_known(changes, ("size", "do_image_splitting"))
        splits = changes.get("do_image_splitting", settings["do_image_splitting"])
        if not isinstance(splits, bool):
            raise ValueError(f"do_image_splitting must be true or false, not {reprlib.repr(splits)}.")
        return {"size": settings["size"] | _read_size(changes, ("longest_edge",)), "do_image_splitting": splits}

    def largest_size(self, settings: Settings) -> int:
        return math.ceil(settings["size"]["longest_edge"] / self._tile) if settings["do_image_splitting"] else 1

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        tiles, _, _ = self._processor.get_number_of_image_patches(height, width, dict(settings))
        return max(1, int(tiles)) * self._tile_tokens

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        result = self._processor(images=[[image]], return_row_col_info=True, do_pad=False, **settings)
        tiles = np.asarray(result["pixel_values"][0], np.float32)
        patch, side = self._patch, self._tile // self._patch
        # A convolution leaves out a rim that fills no patch.
        squares = tiles[:, :, : side * patch, : side * patch].reshape(len(tiles), 3, side, patch, side, patch)
        values = np.ascontiguousarray(squares.transpose(0, 2, 4, 1, 3, 5)).reshape(-1, 3 * patch * patch)
        tile = self.image_token * self._tile_tokens
        columns = range(1, result["cols"][0][0] + 1)
        lines = [
            "".join(f"{self._FRAME}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
            for row in range(1, result["rows"][0][0] + 1)
        ]
        text = "\n".join(filter(None, ["".join(lines), f"{self._FRAME}<global-img>{tile}{self._FRAME}"]))
        return Patches(values, (len(tiles), side, side), text)


# By model_type. Each takes config.json and the stored settings of the image processor.
PROCESSORS: dict[str, Callable[[Mapping[str, Any], dict[str, Any]], Processor]] = {
    "qwen2_vl": QwenProcessor,
    "qwen2_5_vl": QwenProcessor,
    "idefics3": IdeficsProcessor,
    "smolvlm": IdeficsProcessor,
}


def _require_same(name: str, stored: object, wanted: object) -> None:
    if stored != wanted:
        raise ValueError(f"its {name} is {stored!r}, but config.json needs {wanted!r}")


def _require_known(values: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in values:
        if key not in known:
            hint = did_you_mean(str(key), known)
            raise ValueError(f"this model takes {', '.join(known)}, and not {reprlib.repr(key)}.{hint}")


def _read_size(changes: Mapping[str, Any], edges: tuple[str, ...]) -> dict[str, int]:
    size = changes.get("size", {})
    if not isinstance(size, Mapping):
        raise ValueError(f'size must be a dict, such as {{"longest_edge": 1024}}, not {reprlib.repr(size)}.')
    _require_known(size, edges)
    return {edge: _positive(edge, value) for edge, value in size.items()}


def _positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**40:
        raise ValueError(f"{name} must be a whole number of pixels above 0.")
    return int(value)
