"""The images of Idefics3 and SmolVLM are cut into square tiles, which a view of the whole follows."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from octavo.multimodal.processors.base import (
    Patches,
    Processor,
    Settings,
    positive,
    read_size,
    require_known,
    require_same,
    square_patches,
)


class IdeficsProcessor(Processor):
    image_token = placeholder = "<image>"
    _FRAME = "<fake_token_around_image>"

    def __init__(self, config: Mapping[str, Any], stored: dict[str, Any]) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._processor: Any = Idefics3ImageProcessorPil.from_dict(stored)
        vision = config.get("vision_config") or {}
        self._tile = positive("max_image_size", self._processor.max_image_size["longest_edge"])
        self._patch = int(vision.get("patch_size", 32))
        require_same("max_image_size", self._tile, vision.get("image_size", 224))
        self._tile_tokens = int((self._tile // self._patch) ** 2 // config.get("scale_factor", 2) ** 2)
        self.token_pixels = self._tile**2 / self._tile_tokens
        self.settings = {
            "size": {"longest_edge": positive("longest_edge", self._processor.size["longest_edge"])},
            "do_image_splitting": bool(self._processor.do_image_splitting),
        }

    def apply(self, settings: Settings, changes: Mapping[str, Any]) -> Settings:
        require_known(changes, ("size", "do_image_splitting"))
        splits = changes.get("do_image_splitting", settings["do_image_splitting"])
        if not isinstance(splits, bool):
            raise ValueError(f"do_image_splitting must be true or false, not {reprlib.repr(splits)}.")
        return {"size": settings["size"] | read_size(changes, ("longest_edge",)), "do_image_splitting": splits}

    def largest_size(self, settings: Settings) -> int:
        return math.ceil(settings["size"]["longest_edge"] / self._tile) if settings["do_image_splitting"] else 1

    def count_tokens(self, width: int, height: int, settings: Settings) -> int:
        tiles, _, _ = self._processor.get_number_of_image_patches(height, width, dict(settings))
        return max(1, int(tiles)) * self._tile_tokens

    def cut(self, image: Image.Image, settings: Settings) -> Patches:
        result = self._processor(images=[[image]], return_row_col_info=True, do_pad=False, **settings)
        tiles = np.asarray(result["pixel_values"][0], np.float32)
        side = self._tile // self._patch
        tile = self.image_token * self._tile_tokens
        columns = range(1, result["cols"][0][0] + 1)
        lines = [
            "".join(f"{self._FRAME}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
            for row in range(1, result["rows"][0][0] + 1)
        ]
        text = "\n".join(filter(None, ["".join(lines), f"{self._FRAME}<global-img>{tile}{self._FRAME}"]))
        return Patches(square_patches(tiles, self._patch), (len(tiles), side, side), text)
