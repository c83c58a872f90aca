"""Qwen3 with a mixture of experts in some or all of its layers."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import mixtral, qwen3


def describe(config: ConfigReader) -> DecoderSpec:
    count = config.size("num_local_experts", config.size("num_experts", 128))
    config = config.with_defaults(head_dim=None, num_experts_per_tok=8, num_key_value_heads=4)
    config = config.with_values(num_experts=count)
    # Its window, if it is used, applies to every layer.
    spec = qwen3.describe(config.with_values(max_window_layers=0, layer_types=None))
    experts = mixtral.read_experts(
        config, config.size("moe_intermediate_size"), normalizes=config.flag("norm_topk_prob", False)
    )
    dense, step = config.values.get("mlp_only_layers") or [], config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        raise config.fault("mlp_only_layers", "a list of layers")
    return spec.with_blocks(
        lambda layer, block: block if layer in dense or (layer + 1) % step else replace(block, mlp=experts)
    )
