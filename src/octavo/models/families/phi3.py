"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused matrices."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.names import Names
from octavo.models.windows import with_windows


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    scaling = config.section("rope_scaling").values
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
        # Early releases had these names for it.
        config = config.with_values(rope_scaling={**scaling, "rope_type": "longrope"})
    names = ("gate_up_proj", "gate_up_proj", "down_proj")
    mlp = GatedMlp(config.size("intermediate_size"), config.activation("hidden_act", "silu"), names=names)
    spec = llama.describe(config).with_blocks(lambda layer, block: replace(block, mlp=mlp))
    return replace(with_windows(spec, config, lambda layer: True), names=Names(qkv=("qkv_proj",)))
