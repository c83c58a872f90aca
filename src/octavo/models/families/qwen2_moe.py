"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with a mixture of experts, and a shared expert behind a gate."""

from __future__ import annotations

from dataclasses import replace

from octavo.errors import ConfigurationError
from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.experts import MixtureOfExperts, SharedExpert
from octavo.models.families import llama, mixtral
from octavo.models.windows import FULL, SLIDING, read_layer_types, with_windows

_DEFAULTS = {
    "num_key_value_heads": 16,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    bias, window_end = config.flag("qkv_bias", True), config.number("max_window_layers", 28)
    spec = with_attention(llama.describe_layers(config), lambda _, own: replace(own, qkv_bias=bias, output_bias=False))
    if config.flag("use_sliding_window", False):
        spec = with_windows(spec, config, lambda layer: layer % 2 == 0 and layer < window_end)
    elif SLIDING in read_layer_types(config, len(spec.blocks), (FULL, SLIDING), lambda layer: FULL):
        raise ConfigurationError(
            f"The model's config has {SLIDING} in layer_types, but use_sliding_window is false. Transformers then "
            "has a window of 0. Make the two agree with --hf-overrides."
        )
    return with_experts(spec, config, read_experts(config, normalizes=config.flag("norm_topk_prob", False)))


def read_experts(config: ConfigReader, *, normalizes: bool) -> MixtureOfExperts:
    experts = mixtral.read_experts(config, config.size("moe_intermediate_size"), normalizes=normalizes)
    shared = replace(experts.expert, width=config.size("shared_expert_intermediate_size"))
    return replace(experts, shared=SharedExpert(shared, "shared_expert", "shared_expert_gate"))


def with_experts(spec: DecoderSpec, config: ConfigReader, experts: MixtureOfExperts) -> DecoderSpec:
    """In the layers that the config does not keep dense."""
    dense, step = config.integers("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    return spec.with_blocks(
        lambda layer, block: block if layer in dense or (layer + 1) % step else replace(block, mlp=experts)
    )
