"""Qwen3 with a mixture of experts in some or all of its layers."""

from __future__ import annotations

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import mixtral, qwen2_moe, qwen3
from octavo.models.rope import PLAIN_ROPE, RopeRules


def describe(config: ConfigReader, rope: RopeRules = PLAIN_ROPE) -> DecoderSpec:
    count = config.size("num_local_experts", config.size("num_experts", 128))
    config = config.with_defaults(head_dim=None, num_experts_per_tok=8, num_key_value_heads=4)
    config = config.with_values(num_experts=count)
    # Its window, if it is used, applies to every layer.
    spec = qwen3.describe(config.with_values(max_window_layers=0, layer_types=None), rope)
    experts = mixtral.read_experts(
        config, config.size("moe_intermediate_size"), normalizes=config.flag("norm_topk_prob", False)
    )
    return qwen2_moe.with_experts(spec, config, experts)
