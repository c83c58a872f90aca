"""Llama 1 to 3, and the many models that share its layout."""

from __future__ import annotations

from octavo.models.attention import Attention
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.feed_forward import GatedMlp
from octavo.models.rope import PLAIN_ROPE, RopeRules, read_rope
from octavo.models.windows import without_windows
from octavo.ops.interface import AttentionSpec


def describe(config: ConfigReader) -> DecoderSpec:
    return without_windows(describe_layers(config), config)


def describe_layers(config: ConfigReader, rope: RopeRules = PLAIN_ROPE) -> DecoderSpec:
    """All but the windows, for which each family has its own rule."""
    require_usual_layers(config)
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.fault("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = config.size("head_dim", hidden_size // heads)
    attention = Attention(
        AttentionSpec(heads, kv_heads, head_size, head_size**-0.5),
        read_rope(config, head_size, config.size("max_position_embeddings", 2048), rope),
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
    )
    block = BlockSpec(
        attention,
        GatedMlp(
            config.size("intermediate_size"), config.activation("hidden_act", "silu"), config.flag("mlp_bias", False)
        ),
    )
    return DecoderSpec(
        vocabulary_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        blocks=(block,) * config.size("num_hidden_layers"),
        norm=NormSpec(config.number("rms_norm_eps", 1e-6)),
        ties_embedding=config.flag("tie_word_embeddings", False),
    )


def require_usual_layers(config: ConfigReader) -> None:
    """Transformers reads these keys in every family."""
    config.require("is_causal", True, "in a decoder, whose tokens cannot attend to later ones")
    if config.values.get("per_layer_config"):
        raise config.fault("per_layer_config", "empty")
