"""Mixtral: Mistral with a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.experts import MixtureOfExperts, read_routing
from octavo.models.families import mistral
from octavo.models.feed_forward import GatedMlp
from octavo.models.names import Names


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    # All its layers have one mask.
    config = config.with_values(layer_types=None)
    experts = read_experts(config, config.size("intermediate_size"), normalizes=True)
    experts = replace(experts, expert=replace(experts.expert, names=("w1", "w3", "w2")))
    spec = mistral.describe(config).with_blocks(lambda layer, block: replace(block, mlp=experts))
    return replace(spec, names=Names(mlp="block_sparse_moe"))


def read_experts(config: ConfigReader, width: int, *, normalizes: bool) -> MixtureOfExperts:
    count = config.size("num_experts", config.size("num_local_experts", 8))
    routing = read_routing(config.with_defaults(num_experts_per_tok=2), count, normalizes=normalizes)
    return MixtureOfExperts(GatedMlp(width, config.activation("hidden_act", "silu")), routing)
