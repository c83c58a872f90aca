"""Qwen2.5-VL: Qwen2-VL with RMS norms, gated MLPs and windows in its tower."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.families import qwen2_vl
from octavo.models.feed_forward import GatedMlp
from octavo.models.vision.model import VisionModelSpec


def describe(config: ConfigReader) -> VisionModelSpec:
    vision = config.section("vision_config")
    mlp = GatedMlp(vision.size("intermediate_size", 3420), vision.activation("hidden_act", "silu"), True)
    tower = qwen2_vl.describe_tower(config, vision.size("hidden_size", 3584), NormSpec(1e-6), mlp)

    token_pixels = tower.merge_size * tower.patch_shape[-1]
    window_side = vision.size("window_size", 112) // token_pixels
    if not window_side:
        raise vision.fault("window_size", f"at least the {token_pixels} pixels of a token")
    unwindowed = vision.values.get("fullatt_block_indexes", [7, 15, 23, 31])
    if not isinstance(unwindowed, list) or not all(isinstance(index, int) for index in unwindowed):
        raise vision.fault("fullatt_block_indexes", "a list of integers")
    windowed = frozenset(range(tower.encoder.depth)).difference(unwindowed)
    encoder = replace(tower.encoder, windowed_blocks=windowed)
    return qwen2_vl.assemble(config, replace(tower, encoder=encoder, window_side=window_side))
