"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and optional windows."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.families import llama
from octavo.models.spec import DecoderSpec
from octavo.models.windows import with_windows


def describe(config: ConfigReader) -> DecoderSpec:
    spec = llama.describe(config, default_context_length=32_768)
    spec = replace(spec, qkv_bias=True, output_bias=False, mlp_bias=False)
    if not config.flag("use_sliding_window", False):
        return spec
    first_windowed = config.number("max_window_layers", 28)
    return with_windows(spec, config, lambda layer: layer >= first_windowed)
