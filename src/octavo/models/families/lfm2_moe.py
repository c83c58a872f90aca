"""LFM2 with a mixture of experts, routed by sigmoids, after its first layers."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.experts import MixtureOfExperts, read_routing
from octavo.models.families import lfm2
from octavo.models.feed_forward import GatedMlp


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=4)
    routing = read_routing(config, config.size("num_experts", 32), normalizes=config.flag("norm_topk_prob", True))
    experts = MixtureOfExperts(
        GatedMlp(config.size("moe_intermediate_size"), "silu", names=lfm2.MLP_NAMES),
        replace(routing, scoring="sigmoid", epsilon=1e-6),
        scale=config.positive("routed_scaling_factor", 1.0),
        choice_bias="expert_bias" if config.flag("use_expert_bias", True) else None,
    )
    dense = config.count("num_dense_layers", 2)
    return lfm2.describe_layers(config).with_blocks(
        lambda i, block: block if i < dense else replace(block, mlp=experts)
    )
