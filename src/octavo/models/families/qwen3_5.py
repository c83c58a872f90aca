"""Qwen3.5, 3.6 and 3.8: gated delta nets, and gated attention in every fourth layer."""

from __future__ import annotations

from dataclasses import replace

from octavo.models.attention import with_attention
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import DecoderSpec
from octavo.models.delta_net import DeltaNet
from octavo.models.families import llama
from octavo.models.names import DraftHeadNames, Names
from octavo.models.rope import RopeRules
from octavo.models.windows import FULL, read_layer_types
from octavo.ops.interface import DeltaRuleSpec

TEXT_ROPE = RopeRules(is_partial=True)
# Without images, a token's position is the same on all three axes.
IMAGE_ROPE = RopeRules(is_partial=True, sections=(11, 11, 10), interleaves_axes=True)
_LINEAR = "linear_attention"
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
}
_DRAFT_HEADS = (DraftHeadNames.under("mtp"), DraftHeadNames.under("model.mtp"))
_NAMES = Names(ignored=tuple(head.prefix for head in _DRAFT_HEADS)).beside("visual")


def describe(config: ConfigReader, rope: RopeRules = TEXT_ROPE, *, is_fused: bool = False) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    # Published configs have these two, and Transformers takes their values for granted.
    config.require("attn_output_gate", True, "in this family")
    config.choice("output_gate_type", "swish", {"swish": None, "silu": None})
    spec = with_attention(
        llama.describe_layers(config, rope),
        lambda layer, own: replace(own, head_norms=("q_norm", "k_norm"), has_gates_in_queries=True),
    )
    rule = DeltaRuleSpec(
        config.size("linear_num_key_heads", 16),
        config.size("linear_num_value_heads", 32),
        config.size("linear_key_head_dim", 128),
        config.size("linear_value_head_dim", 128),
        # A GGUF file's order of the value heads.
        config.flag("linear_cycles_key_heads", False) and not is_fused,
    )
    if rule.value_heads % rule.key_heads:
        raise config.fault("linear_num_value_heads", f"a multiple of linear_num_key_heads, {rule.key_heads}")
    net = DeltaNet(rule, config.size("linear_conv_kernel_dim", 4), config.activation("hidden_act", "silu"), is_fused)
    period = config.size("full_attention_interval", 4)
    kinds = read_layer_types(config, len(spec.blocks), (FULL, _LINEAR), lambda i: _LINEAR if (i + 1) % period else FULL)
    spec = spec.with_blocks(lambda layer, block: replace(block, mixer=net) if kinds[layer] == _LINEAR else block)
    # Qwen3-Next has a head and no key for it.
    may_draft = config.count("mtp_num_hidden_layers", 1) and not config.flag("mtp_use_dedicated_embeddings", False)
    names = replace(_NAMES, draft_heads=_DRAFT_HEADS if may_draft else ())
    return replace(spec, names=names, norm=replace(spec.norm, offset=1))


def describe_text_part(config: ConfigReader, rope: RopeRules = TEXT_ROPE) -> DecoderSpec:
    return describe(text_config(config), rope)


def text_config(config: ConfigReader) -> ConfigReader:
    llama.require_usual_layers(config)
    text = config.section("text_config")
    return text.with_values(tie_word_embeddings=True) if config.flag("tie_word_embeddings", False) else text
