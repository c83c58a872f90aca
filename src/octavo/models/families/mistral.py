"""Mistral: Llama with a sliding window, which later releases turn off."""

from __future__ import annotations

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.windows import with_windows


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    return with_windows(llama.describe_layers(config), config, lambda layer: True)
