"""Llama 1 to 3, and the many models that share its layout."""

from __future__ import annotations

from octavo.models.config_reader import ConfigReader
from octavo.models.rope import read_rope
from octavo.models.spec import DecoderSpec
from octavo.ops.interface import AttentionSpec


def describe(config: ConfigReader, default_context_length: int = 2048) -> DecoderSpec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.fault("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = config.size("head_dim", hidden_size // heads)
    return DecoderSpec(
        vocabulary_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        attention=(AttentionSpec(heads, kv_heads, head_size, head_size**-0.5),) * config.size("num_hidden_layers"),
        rope=read_rope(config, head_size, config.size("max_position_embeddings", default_context_length)),
        activation=config.activation("hidden_act", "silu"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        ties_embedding=config.flag("tie_word_embeddings", False),
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )
