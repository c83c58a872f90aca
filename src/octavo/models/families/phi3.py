"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused matrices."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.rope import RopeRules
from octavo.models.windows import with_one_window

# Early releases had other names for longrope.
_ROPE = RopeRules(is_partial=True, longrope_names=("su", "yarn"))


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    names = ("gate_up_proj", "gate_up_proj", "down_proj")
    mlp = GatedMlp(config.size("intermediate_size"), config.activation("hidden_act", "silu"), names=names)
    spec = llama.describe_layers(config, _ROPE).with_blocks(lambda layer, block: replace(block, mlp=mlp))
    return with_attention(with_one_window(spec, config), lambda layer, own: replace(own, qkv=("qkv_proj",)))
