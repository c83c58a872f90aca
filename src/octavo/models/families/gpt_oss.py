"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped activation."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.experts import MixtureOfExperts, read_routing
from octavo.models.families import llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.rope import with_default_rope
from octavo.models.windows import with_windows
from octavo.ops.interface import ClampedSwiglu

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "attention_bias": True,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: ConfigReader) -> DecoderSpec:
    # Transformers' experts do not read hidden_act.
    config = with_default_rope(config.with_defaults(**_DEFAULTS), _YARN).with_values(hidden_act="silu")
    spec = with_windows(llama.describe_layers(config), config, lambda layer: layer % 2 == 0)
    spec = with_attention(spec, lambda layer, own: replace(own, heads=replace(own.heads, has_sinks=True)))
    experts = MixtureOfExperts(
        GatedMlp(config.size("intermediate_size"), "silu", bias=True),
        read_routing(config, config.size("num_experts", config.size("num_local_experts", 128)), normalizes=True),
        clamped=ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7.0)),
        router_bias=True,
        routers=("router",),
    )
    return spec.with_blocks(lambda layer, block: replace(block, mlp=experts))
