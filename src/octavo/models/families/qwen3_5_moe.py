"""Qwen3.5 with a mixture of experts and a shared expert in every layer."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import qwen2_moe, qwen3_5
from octavo.models.rope import RopeRules

DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(config: ConfigReader, rope: RopeRules = qwen3_5.TEXT_ROPE) -> DecoderSpec:
    # No layer has a dense MLP, so the config gives no width for one.
    config = config.with_defaults(**DEFAULTS).with_values(intermediate_size=1)
    experts = qwen2_moe.read_experts(config, normalizes=True)
    return qwen3_5.describe(config, rope).with_blocks(lambda layer, block: replace(block, mlp=experts))


def describe_text_part(config: ConfigReader, rope: RopeRules = qwen3_5.TEXT_ROPE) -> DecoderSpec:
    return describe(qwen3_5.text_config(config), rope)
