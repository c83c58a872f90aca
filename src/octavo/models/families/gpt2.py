"""GPT-2: learned positions, layer norms, and a bias on everything."""

from __future__ import annotations

import torch

from octavo.errors import ConfigurationError
from octavo.models.attention import Attention
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.families.llama import require_usual_layers
from octavo.models.feed_forward import PlainMlp
from octavo.models.names import Names
from octavo.models.rope import Rope
from octavo.models.windows import without_windows
from octavo.ops.interface import AttentionSpec

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_NAMES = Names(
    prefixes=("transformer.", ""),
    transposed=True,
    embedding="wte",
    position_embedding="wpe",
    layers="h",
    final_norm="ln_f",
    mixer_norm="ln_1",
    mlp_norm="ln_2",
    # Stored causal masks.
    ignored_in_layer=("attn.bias", "attn.masked_bias"),
)


def describe(config: ConfigReader) -> DecoderSpec:
    require_usual_layers(config)
    config = config.with_values(**{own: config.values[usual] for usual, own in _ALIASES.items() if usual in config})
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    length = config.size("n_positions", 1024)
    if (config.max_model_len or length) > length:
        raise ConfigurationError(f"The model has embeddings for {length:,} positions only. Lower max_model_len.")
    no_rope = Rope(torch.empty(0), length)
    mlp = PlainMlp(
        config.size("n_inner", 4 * width),
        config.activation("activation_function", "gelu_new"),
        names=("c_fc", "c_proj"),
    )
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    shrinks = config.flag("scale_attn_by_inverse_layer_idx", False)

    def block(layer: int) -> BlockSpec:
        own = AttentionSpec(heads, heads, width // heads, scale / (layer + 1) if shrinks else scale)
        attention = Attention(
            own, no_rope, qkv_bias=True, output_bias=True, module="attn", qkv=("c_attn",), output="c_proj"
        )
        return BlockSpec(attention, mlp)

    spec = DecoderSpec(
        vocabulary_size=config.size("vocab_size", 50_257),
        hidden_size=width,
        blocks=tuple(map(block, range(config.size("n_layer", 12)))),
        norm=NormSpec(config.number("layer_norm_epsilon", 1e-5), centers=True, bias=True),
        ties_embedding=config.flag("tie_word_embeddings", True),
        names=_NAMES,
    )
    return without_windows(spec, config)
