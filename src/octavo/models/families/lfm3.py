"""LFM3: LFM2 with windowed layers, a gate on each attention head, and a norm after each part of a block."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import Attention, with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import lfm2, llama
from octavo.models.rope import read_rope_of_kind
from octavo.models.windows import FULL, SLIDING, read_layer_types

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128_000,
    "sliding_window": 256,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}
_PATTERN = (SLIDING, lfm2.CONVOLUTION, FULL, lfm2.CONVOLUTION)


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    if "rms_norm_eps" in config:
        config = config.with_values(norm_eps=config.number("rms_norm_eps"))
    spec = llama.describe_layers(config.with_values(rope_parameters=None, rope_scaling=None))
    kinds = read_layer_types(config, len(spec.blocks), _PATTERN[:3], lambda i: _PATTERN[i % 4 if i else 1])
    size = spec.attention[0].head_size
    ropes = {kind: read_rope_of_kind(config, kind, size, _ROPES) for kind in _ROPES if kind in kinds}
    # Transformers renames the first to the second as it loads.
    gates = ("gate_proj", "g_proj") if config.flag("use_attention_gate", True) else ()

    def complete(layer: int, own: Attention) -> Attention:
        heads = replace(own.heads, window=config.size("sliding_window") if kinds[layer] == SLIDING else None)
        return replace(own, heads=heads, rope=ropes[kinds[layer]], head_norms=("q_norm", "k_norm"), head_gates=gates)

    spec = with_attention(lfm2.with_convolutions(spec, config, kinds, config.size("conv_L_cache", 7)), complete)
    if not config.flag("use_sandwich_norm", True):
        return spec
    return replace(
        spec, names=replace(spec.names, norm_after_mixer="post_operator_norm", norm_after_mlp="post_ffn_norm")
    )
