"""Ministral 3 and Devstral 2: Mistral with queries that grow past the trained length."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.rope import rope_settings, with_default_rope
from octavo.models.windows import with_one_window

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: ConfigReader) -> DecoderSpec:
    config = with_default_rope(config.with_defaults(**_DEFAULTS), _YARN)
    spec, rope = with_one_window(llama.describe_layers(config), config), rope_settings(config)
    if not (strength := rope.number("llama_4_scaling_beta", 0)):
        return spec
    scaling = (strength, rope.size("original_max_position_embeddings", config.size("max_position_embeddings")))
    return with_attention(spec, lambda layer, own: replace(own, position_scaling=scaling))
