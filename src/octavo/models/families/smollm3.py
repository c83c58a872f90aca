"""SmolLM3: Llama with no rope in every fourth layer."""

from __future__ import annotations

from dataclasses import replace

import torch

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.rope import Rope
from octavo.models.windows import with_windows

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    spec, period = llama.describe_layers(config), config.size("no_rope_layer_interval", 4)
    # Despite the key's name, a layer with a 1 has rope.
    rotates = config.integers("no_rope_layers", [(layer + 1) % period for layer in range(len(spec.blocks))])
    if len(rotates) < len(spec.blocks):
        raise config.fault("no_rope_layers", f"a list of {len(spec.blocks)}")
    no_rope, is_windowed = Rope(torch.empty(0), spec.context_length), config.flag("use_sliding_window", False)
    spec = with_attention(spec, lambda layer, own: own if rotates[layer] else replace(own, rope=no_rope))
    return with_windows(spec, config, lambda layer: is_windowed and not rotates[layer])
