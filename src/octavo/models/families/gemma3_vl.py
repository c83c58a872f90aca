"""Gemma 3 with images: a SigLIP tower, whose tokens see each other in every layer of the decoder."""

from __future__ import annotations

import math
from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.vision.model import VisionModelSpec, join_tower, seeing_whole_images
from octavo.models.vision.siglip import AveragingConnector, describe_siglip

_PREFIXES = ("vision_tower.vision_model.", "vision_tower.", "model.vision_tower.vision_model.", "model.vision_tower.")


def add_tower(config: ConfigReader, decoder: DecoderSpec) -> VisionModelSpec:
    vision = config.section("vision_config").with_defaults(hidden_size=768, patch_size=16, num_attention_heads=12)
    vision.choice("model_type", "siglip_vision_model", {"siglip_vision_model": None})
    tower = describe_siglip(vision, AveragingConnector(decoder.hidden_size), _PREFIXES)
    token_count = config.size("mm_tokens_per_image", 256)
    side = math.isqrt(token_count)
    if side**2 != token_count or side > tower.position_side or tower.position_side % side:
        raise config.fault("mm_tokens_per_image", f"the square of a divisor of {tower.position_side}")
    token_id = config.size("image_token_id", config.size("image_token_index", 262_144))
    spec = join_tower(decoder, replace(tower, merge_size=tower.position_side // side), token_id)
    return seeing_whole_images(spec, token_count, lambda heads: True)
