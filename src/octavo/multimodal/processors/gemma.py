"""Gemma 3 reads an image as one square. Gemma 4 keeps its shape, and scales it to a budget of tokens."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from octavo.multimodal.processors.base import (
    Patches,
    Pixels,
    Processor,
    Settings,
    require_known,
    require_same,
    square_patches,
)

# The model was trained with these.
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma3Processor(Processor):
    image_token = placeholder = "<start_of_image>"
    # The vocabulary of many GGUF files ends before the first.
    row_tokens = ("<image_soft_token>", "<pad>")
    margin = "\n\n"

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        vision = config["vision_config"]
        self._side, self._patch = vision.get("image_size", 224), vision.get("patch_size", 16)
        size = stored.get("size") or 224
        size = (size.get("height"), size.get("width")) if isinstance(size, Mapping) else (size, size)
        require_same("size", size, (self._side, self._side))
        self._pixels = Pixels(stored, resample=2, image_mean=0.5, image_std=0.5)
        self._token_count: int = config.get("mm_tokens_per_image") or 256
        self.token_pixels = self._side**2 / self._token_count
        self.settings = self.apply({}, {"do_pan_and_scan": stored.get("do_pan_and_scan")})

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        if changes.get("do_pan_and_scan") or any(str(key).startswith("pan_and_scan") for key in changes):
            raise ValueError("Octavo does not run pan-and-scan. Turn do_pan_and_scan off, and send crops as images.")
        require_known(changes, ("do_pan_and_scan",))
        return settings

    def largest_size(self, settings: Settings) -> int:
        return self._token_count

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        return self._token_count

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        values = square_patches(self._pixels.read(image, self._side, self._side)[None], self._patch)
        side = self._side // self._patch
        return Patches(
            values, (1, side, side), f"<start_of_image>{self.row_tokens[0] * self._token_count}<end_of_image>"
        )


class Gemma4Processor(Processor):
    image_token = placeholder = "<|image|>"

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        vision = config["vision_config"]
        self._patch, self._merge = stored.get("patch_size", 16), stored.get("pooling_kernel_size", 3)
        require_same("patch_size", self._patch, vision.get("patch_size", 16))
        require_same("pooling_kernel_size", self._merge, vision.get("pooling_kernel_size", 3))
        self._pixels = Pixels(stored, resample=3, do_normalize=False, image_mean=0, image_std=1)
        self.token_pixels = (self._merge * self._patch) ** 2
        self.settings = self.apply({}, {"max_soft_tokens": stored.get("max_soft_tokens") or 280})

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        require_known(changes, ("max_soft_tokens",))
        budget = {**settings, **changes}["max_soft_tokens"]
        if budget not in _TOKEN_BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {_TOKEN_BUDGETS}, not {reprlib.repr(budget)}.")
        return {"max_soft_tokens": int(budget)}

    def largest_size(self, settings: Settings) -> int:
        return int(settings["max_soft_tokens"])

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        return math.prod(self._token_grid(width, height, settings))

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        rows, columns = self._token_grid(*image.size, settings)
        side = self._merge * self._patch
        values, grid = self._arrange(self._pixels.read(image, rows * side, columns * side), rows, columns)
        return Patches(
            values.reshape(math.prod(grid), -1), grid, f"<|image>{self.image_token * (rows * columns)}<image|>"
        )

    def _arrange(self, pixels: Any, rows: int, columns: int) -> tuple[Any, tuple[int, int, int]]:
        merge, patch = self._merge, self._patch
        squares = pixels.reshape(3, rows, merge, patch, columns, merge, patch).transpose(1, 4, 2, 5, 3, 6, 0)
        return np.ascontiguousarray(squares), (1, rows * merge, columns * merge)

    def _token_grid(self, width: int, height: int, settings: Settings) -> tuple[int, int]:
        budget, side = settings["max_soft_tokens"], self._merge * self._patch
        scale = math.sqrt(budget * side**2 / (height * width))
        rows, columns = math.floor(scale * height / side), math.floor(scale * width / side)
        if rows and columns:
            return rows, columns
        length = min(max(width, height) // min(width, height), budget)
        return (length, 1) if rows else (1, length)


class Gemma4UnifiedProcessor(Gemma4Processor):
    """A token's whole square of pixels is one patch."""

    def _arrange(self, pixels: Any, rows: int, columns: int) -> tuple[Any, tuple[int, int, int]]:
        side = self._merge * self._patch
        squares = pixels.reshape(3, rows, side, columns, side).transpose(1, 3, 2, 4, 0)
        return np.ascontiguousarray(squares), (1, rows, columns)
