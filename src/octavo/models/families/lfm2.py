"""LFM2: gated short convolutions, and attention in some layers."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.families import llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.names import Names
from octavo.models.short_convolution import ShortConvolution
from octavo.models.windows import FULL, read_layer_types
from octavo.ops.interface import ConvolutionSpec

CONVOLUTION = "conv"
NAMES = Names(final_norm="embedding_norm", mixer_norm="operator_norm", mlp_norm="ffn_norm", mlp="feed_forward")
MLP_NAMES = ("w1", "w3", "w2")
_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6}


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(block_ffn_dim_multiplier=1.0)
    width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" in config:
            unit = config.size("block_multiple_of", 256)
            width = -(-int(config.positive("block_ffn_dim_multiplier") * width) // unit) * unit
    return describe_layers(config.with_values(intermediate_size=width))


def describe_layers(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS).with_values(attention_bias=False)
    spec = with_attention(
        llama.describe_layers(config),
        lambda layer, own: replace(own, head_norms=("q_layernorm", "k_layernorm"), output="out_proj"),
    )
    full = config.integers("full_attn_idxs", list(range(len(spec.blocks))))
    kinds = read_layer_types(
        config, len(spec.blocks), (FULL, CONVOLUTION), lambda i: FULL if i in full else CONVOLUTION
    )
    spec = with_convolutions(spec, config, kinds, config.size("conv_L_cache", 3))
    return replace(spec, ties_embedding=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)))


def with_convolutions(spec: DecoderSpec, config: ConfigReader, kinds: list[str], width: int) -> DecoderSpec:
    """And with what else all LFM models have in place of Llama's parts."""
    convolution = ShortConvolution(ConvolutionSpec(spec.hidden_size, width), config.flag("conv_bias", False))
    mlp = GatedMlp(config.size("intermediate_size"), "silu", names=MLP_NAMES)
    spec = spec.with_blocks(lambda i, block: BlockSpec(convolution if kinds[i] == CONVOLUTION else block.mixer, mlp))
    return replace(spec, names=NAMES, norm=NormSpec(config.number("norm_eps", 1e-5)))
