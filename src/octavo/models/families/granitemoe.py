"""Granite with a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import granite, mixtral
from octavo.models.names import Names


def describe(config: ConfigReader) -> DecoderSpec:
    experts = mixtral.read_experts(config, config.size("intermediate_size"), normalizes=True)
    experts = replace(experts, routers=("router.layer", "router"))
    spec = granite.describe(config).with_blocks(lambda layer, block: replace(block, mlp=experts))
    return replace(spec, names=Names(mlp="block_sparse_moe"))
