"""Qwen3.5 with images: Qwen3-VL's tower and positions, with no deep features."""

from __future__ import annotations

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import qwen3_5, qwen3_5_moe, qwen3_vl
from octavo.models.vision.model import VisionModelSpec, join_tower


def add_tower(config: ConfigReader, decoder: DecoderSpec) -> VisionModelSpec:
    describe = qwen3_5_moe.describe if "moe" in config.values["model_type"] else qwen3_5.describe
    decoder = describe(qwen3_5.text_config(config) if "text_config" in config else config, qwen3_5.IMAGE_ROPE)
    return join_tower(decoder, qwen3_vl.describe_tower(config, decoder), config.size("image_token_id", 248_056))
