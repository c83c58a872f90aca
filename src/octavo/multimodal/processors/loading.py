"""Makes a model's processor from its stored settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

from octavo.checkpoints.processor_files import read_processor_settings, tower_family
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.multimodal.processors.base import Processor
from octavo.multimodal.processors.gemma import Gemma3Processor, Gemma4Processor, Gemma4UnifiedProcessor
from octavo.multimodal.processors.idefics import IdeficsProcessor
from octavo.multimodal.processors.qwen import QwenProcessor

# By `tower_family`.
PROCESSORS: dict[str, Callable[[Mapping[str, Any], dict[str, Any]], Processor]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenProcessor),
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4UnifiedProcessor,
    "idefics3": IdeficsProcessor,
    "smolvlm": IdeficsProcessor,
}


def load_processor(source: ModelSource) -> Processor:
    stored, label = read_processor_settings(source)
    try:
        processor = PROCESSORS[tower_family(source.config)](source.config, stored)
        if not stored.get("do_resize", True):
            raise ValueError("do_resize is off, and the model needs whole patches")
        # Most bad values show only in use.
        processor.cut(Image.new("RGB", (200, 20)), processor.settings)
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        problem = str(error).removesuffix(".")
        raise CheckpointError(f"Cannot use {label}: {problem}. Repair the file, or download it again.") from None
    return processor
