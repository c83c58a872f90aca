"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and optional windows."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.rope import PLAIN_ROPE, RopeRules
from octavo.models.windows import with_windows


def describe(config: ConfigReader, rope: RopeRules = PLAIN_ROPE) -> DecoderSpec:
    spec = describe_unbiased(config, rope)
    return with_attention(spec, lambda layer, own: replace(own, qkv_bias=True, output_bias=False))


def describe_unbiased(config: ConfigReader, rope: RopeRules = PLAIN_ROPE) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096)
    spec = llama.describe_layers(config, rope)
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    first_windowed = config.number("max_window_layers", 28)
    return with_windows(spec, config, lambda layer: layer >= first_windowed)
