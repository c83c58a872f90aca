"""Granite 3 and its dense successors: Llama with four multipliers."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama


def describe(config: ConfigReader) -> DecoderSpec:
    scale = config.positive("attention_multiplier", 1.0)
    return replace(
        with_attention(llama.describe(config), lambda layer, own: replace(own, heads=replace(own.heads, scale=scale))),
        embedding_scale=config.positive("embedding_multiplier", 1.0),
        residual_scale=config.positive("residual_multiplier", 1.0),
        logit_scale=1 / config.positive("logits_scaling", 1.0),
    )
