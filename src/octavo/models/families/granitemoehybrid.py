"""Granite 4's dense models, which have the model type of its hybrids but no Mamba layers and no experts."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import granite
from octavo.models.feed_forward import GatedMlp
from octavo.models.names import Names
from octavo.models.windows import FULL


def describe(config: ConfigReader) -> DecoderSpec:
    key = "layers_block_type" if "layers_block_type" in config else "layer_types"
    kinds = config.values.get(key)
    if not kinds or not isinstance(kinds, list) or any(kind not in ("attention", FULL) for kind in kinds):
        raise config.fault(key, "attention in every layer, since Octavo has no Mamba layers")
    if config.count("num_local_experts", 8):
        raise config.fault("num_local_experts", "0 in this family")
    config.choice("position_embedding_type", None, {"rope": None})
    width, activation = config.size("shared_intermediate_size", 1024), config.activation("hidden_act", "silu")
    mlp = GatedMlp(width, activation, names=("input_linear", "input_linear", "output_linear"))
    spec = granite.describe(config.with_values(layer_types=[FULL] * len(kinds)))
    return replace(spec.with_blocks(lambda layer, block: replace(block, mlp=mlp)), names=Names(mlp="shared_mlp"))
