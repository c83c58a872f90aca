"""Qwen's images keep their shape, and are scaled into a range of pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from octavo.multimodal.processors.base import (
    Patches,
    Pixels,
    Processor,
    Settings,
    positive,
    read_size,
    require_known,
    require_same,
)

_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LONGEST_SHAPE = 200
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class QwenProcessor(Processor):
    image_token = "<|image_pad|>"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        vision = config.get("vision_config") or {}
        self._patch, self._merge = stored.get("patch_size", 14), stored.get("merge_size", 2)
        self._frames = stored.get("temporal_patch_size", 2)
        usual_patch = 14 if config["model_type"].startswith("qwen2") else 16
        require_same("patch_size", self._patch, vision.get("patch_size", usual_patch))
        require_same("merge_size", self._merge, vision.get("spatial_merge_size", 2))
        require_same("temporal_patch_size", self._frames, vision.get("temporal_patch_size", 2))
        self._pixels = Pixels(stored, resample=3, image_mean=_CLIP_MEAN, image_std=_CLIP_DEVIATION)
        self.token_pixels = (self._merge * self._patch) ** 2
        size = stored.get("size") or {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
        self.settings = {
            "size": {edge: positive(edge, stored.get(key) or size.get(edge)) for key, edge in _EDGES.items()}
        }

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        # fps concerns only videos, and vLLM's examples pass it with images too.
        require_known(changes, ("min_pixels", "max_pixels", "size", "fps"))
        given = read_size(changes, ("shortest_edge", "longest_edge"))
        for name, edge in _EDGES.items():
            if name in changes:
                given[edge] = positive(name, changes[name])
        size = settings["size"] | given
        if given.get("shortest_edge", 0) > size["longest_edge"]:
            raise ValueError(f"min_pixels must be at most max_pixels, which is {size['longest_edge']}.")
        return {"size": size}

    def largest_size(self, settings: Settings) -> int:
        return int(settings["size"]["longest_edge"])

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        return math.prod(self._token_grid(width, height, settings))

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        (rows, columns), merge, patch = self._token_grid(*image.size, settings), self._merge, self._patch
        pixels = self._pixels.read(image, rows * merge * patch, columns * merge * patch)
        squares = pixels.reshape(3, rows, merge, patch, columns, merge, patch).transpose(1, 4, 2, 5, 0, 3, 6)
        # An image is a video of equal frames.
        values = np.empty((rows, columns, merge, merge, 3, self._frames, patch, patch), np.float32)
        values[:] = squares[..., None, :, :]
        grid = (1, rows * merge, columns * merge)
        return Patches(values.reshape(math.prod(grid), -1), grid, self.image_token * (rows * columns))

    def _token_grid(self, width: int, height: int, settings: Settings) -> tuple[int, int]:
        if (ratio := max(width, height) / min(width, height)) > _LONGEST_SHAPE:
            raise ValueError(f"its aspect ratio must be at most {_LONGEST_SHAPE}, and is {ratio:.0f}")
        side, fewest, most = self._merge * self._patch, *(settings["size"][edge] for edge in _EDGES.values())
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            excess = math.sqrt(height * width / most)
            return max(1, math.floor(height / excess / side)), max(1, math.floor(width / excess / side))
        if rows * columns * side**2 < fewest:
            lack = math.sqrt(fewest / (height * width))
            return math.ceil(height * lack / side), math.ceil(width * lack / side)
        return rows, columns
