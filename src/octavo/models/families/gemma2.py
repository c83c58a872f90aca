"""Gemma 2: four norms a layer, soft caps on scores and logits, and a window in every other layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.families import llama
from octavo.models.names import Names
from octavo.models.windows import with_windows

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
NAMES = Names(
    norm_after_mixer="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    norm_after_mlp="post_feedforward_layernorm",
)


def describe(config: ConfigReader, is_windowed: Callable[[int], bool] = lambda layer: layer % 2 == 0) -> DecoderSpec:
    config.require("use_bidirectional_attention", False, "in a model that generates text")
    activation = config.values.get("hidden_activation") or "gelu_pytorch_tanh"
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)
    scale, cap = (
        config.positive("query_pre_attn_scalar", 256) ** -0.5,
        config.number("attn_logit_softcapping", 0) or None,
    )
    spec = with_attention(
        llama.describe_layers(config),
        lambda layer, own: replace(own, heads=replace(own.heads, scale=scale, soft_cap=cap)),
    )
    return replace(
        with_windows(spec, config, is_windowed),
        names=NAMES,
        norm=replace(spec.norm, offset=1),
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping", 0) or None,
    )
