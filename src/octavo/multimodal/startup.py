"""Decides what an engine does with images."""

from __future__ import annotations

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.image_limits import images_per_prompt
from octavo.config.settings import ModelSource
from octavo.multimodal.prompts import PromptImages, TextOnly
from octavo.text.tokenizer import Tokenizer

_SETTINGS = ("limit_mm_per_prompt", "mm_processor_kwargs", "allowed_local_media_path", "allowed_media_domains")


def start_images(arguments: EngineArgs, source: ModelSource, tokenizer: Tokenizer, *, has_tower: bool) -> PromptImages:
    """Reads no weights. Only a model that is to read images loads Pillow and Transformers."""
    if images_per_prompt(arguments.limit_mm_per_prompt) == 0:
        return TextOnly("This engine reads only text, since its --limit-mm-per-prompt allows no images.")
    if has_tower:
        from octavo.multimodal.reader import ImageReader

        return ImageReader(arguments, source, tokenizer)
    for name in _SETTINGS:
        if getattr(arguments, name):
            logger.info("%s has no effect: this model reads only text", name)
    if "vision_config" in source.config:
        return TextOnly("Octavo runs this model without its vision tower, so it reads only text.")
    return TextOnly()
