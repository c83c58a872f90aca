"""Decides what an engine does with images."""

from __future__ import annotations

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.multimodal.prompts import PromptImages, TextOnly
from octavo.text.tokenizer import Tokenizer

_SETTINGS = ("limit_mm_per_prompt", "mm_processor_kwargs", "allowed_local_media_path", "allowed_media_domains")


def start_images(
    arguments: EngineArgs,
    source: ModelSource,
    tokenizer: Tokenizer,
    *,
    has_tower: bool,
    is_optional: bool = False,
    obstacle: str | None = None,
) -> PromptImages:
    """Reads no weights. Only a model that is to read images loads Pillow.

    A model for which images are optional starts whatever is wrong with them. `obstacle` says why it has no tower.
    """
    if not arguments.reads_images:
        setting = "--language-model-only" if arguments.language_model_only else "--limit-mm-per-prompt"
        return TextOnly(f"This engine reads only text, since its {setting} allows no images.")
    if has_tower:
        from octavo.multimodal.reader import ImageReader

        try:
            return ImageReader(arguments, source, tokenizer, is_optional=is_optional)
        except CheckpointError as error:
            if not is_optional:
                raise
            obstacle = str(error)
    for name in _SETTINGS:
        if getattr(arguments, name):
            logger.info("%s has no effect: this model reads only text", name)
    if obstacle is not None:
        log = logger.warning if "vision_config" in source.config else logger.info
        log("the model reads only text. %s", obstacle)
        return TextOnly(f"Octavo runs this model without its vision tower, so it reads only text. {obstacle}")
    if "vision_config" in source.config:
        return TextOnly("Octavo runs this model without its vision tower, so it reads only text.")
    return TextOnly()
