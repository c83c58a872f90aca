"""Gemma 4's text model: windowed and full layers with unlike heads, and the parts of its small and expert models."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from octavo.models.attention import Attention
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.decoder import BlockSpec, DecoderSpec
from octavo.models.experts import ExpertsBesideMlp, MixtureOfExperts, read_routing
from octavo.models.families import gemma2, llama
from octavo.models.feed_forward import GatedMlp
from octavo.models.layer_inputs import LayerInputs
from octavo.models.rope import read_rope_of_kind
from octavo.models.windows import FULL, SLIDING, read_layer_types
from octavo.ops.interface import AttentionSpec

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES = replace(gemma2.NAMES, layer_scalar="layer_scalar")
_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")


def describe(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require("is_causal", True, "in a decoder, whose tokens cannot attend to later ones")
    config.choice("use_bidirectional_attention", "vision", {"vision": None})
    count = config.size("num_hidden_layers")
    kinds = read_layer_types(config, count, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % 6 else FULL)
    # Transformers does this whatever the config says.
    kinds[-1] = FULL
    attention = {kind: _attention(config, kind, kinds) for kind in dict.fromkeys(kinds)}
    first_shared = count - config.count("num_kv_shared_layers", 0)
    sources = {kind: layer for layer, kind in enumerate(kinds[: max(0, first_shared)])}
    if sources.keys() != attention.keys():
        raise config.fault("num_kv_shared_layers", "small enough to leave a KV cache to each of the layer_types")

    mlp = GatedMlp(config.size("intermediate_size"), config.activation("hidden_activation", "gelu_pytorch_tanh"))
    later_mlp = replace(mlp, width=2 * mlp.width) if config.flag("use_double_wide_mlp", False) else mlp
    experts = _experts(config, mlp) if config.flag("enable_moe_block", False) else None

    def block(layer: int, kind: str) -> BlockSpec:
        if layer < first_shared:
            return BlockSpec(attention[kind], mlp, experts)
        return BlockSpec(replace(attention[kind], kv_source_layer=sources[kind]), later_mlp, experts)

    return DecoderSpec(
        vocabulary_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        blocks=tuple(map(block, range(count), kinds)),
        norm=NormSpec(config.number("rms_norm_eps", 1e-6)),
        ties_embedding=config.flag("tie_word_embeddings", True),
        names=_NAMES,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping", 0) or None,
        layer_inputs=_layer_inputs(config, mlp),
    )


def describe_unified(config: ConfigReader) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return describe(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def describe_text_part(config: ConfigReader) -> DecoderSpec:
    llama.require_usual_layers(config)
    is_unified = config.values.get("model_type") == "gemma4_unified"
    spec = (describe_unified if is_unified else describe)(config.section("text_config"))
    return replace(spec, names=_NAMES.beside(*_TOWERS), ties_embedding=config.flag("tie_word_embeddings", True))


def _attention(config: ConfigReader, kind: str, kinds: list[str]) -> Attention:
    own, heads = config.with_values(**_head_sizes(config, kind, kinds)), config.size("num_attention_heads")
    kv_heads, head_size = own.size("num_key_value_heads"), own.size("head_dim")
    if heads % kv_heads:
        raise own.fault("num_key_value_heads", f"a divisor of the {heads} attention heads in the {kind} layers")
    has_values = kind == SLIDING or not config.flag("attention_k_eq_v", False)
    return Attention(
        AttentionSpec(heads, kv_heads, head_size, 1.0, config.size("sliding_window") if kind == SLIDING else None),
        read_rope_of_kind(config, kind, head_size, _ROPES),
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        normalizes_values=True,
        qkv=("q_proj", "k_proj", "v_proj" if has_values else "k_proj"),
        head_norms=("q_norm", "k_norm"),
    )


def _head_sizes(config: ConfigReader, kind: str, kinds: list[str]) -> dict[str, Any]:
    """What differs in the layers of that kind. Newer releases of Transformers save it layer by layer."""
    if "per_layer_config" not in config.values:
        sizes = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return sizes if kind == FULL else {}
    listed = config.section("per_layer_config")
    changes = {str(key).lstrip("0") or "0": listed.section(key).values for key in listed.values}
    first, *others = (changes.get(str(layer), {}) for layer, own in enumerate(kinds) if own == kind)
    if first.keys() - {"head_dim", "num_key_value_heads"} or any(other != first for other in others):
        expected = "only head_dim and num_key_value_heads, alike for the layers of each of the layer_types"
        raise config.fault("per_layer_config", expected)
    return first


def _experts(config: ConfigReader, mlp: GatedMlp) -> ExpertsBesideMlp:
    routing = read_routing(config, config.size("num_experts"), normalizes=True, top_key="top_k_experts")
    expert = replace(mlp, width=config.size("moe_intermediate_size"))
    experts = MixtureOfExperts(expert, routing, routers=("router.proj",), expert_scales="router.per_expert_scale")
    # Some quantisers use vLLM's name.
    return ExpertsBesideMlp(replace(experts, lists=("experts", "moe.experts")))


def _layer_inputs(config: ConfigReader, mlp: GatedMlp) -> LayerInputs | None:
    if not (width := config.with_defaults(hidden_size_per_layer_input=256).count("hidden_size_per_layer_input", 0)):
        return None
    if (rows := config.size("vocab_size_per_layer_input", 262_144)) < config.size("vocab_size"):
        raise config.fault("vocab_size_per_layer_input", "at least vocab_size")
    return LayerInputs(rows, width, mlp.activation)
