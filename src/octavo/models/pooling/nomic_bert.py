"""Nomic BERT: BERT with rope, a gated MLP and no biases. It was published with GPT-2's keys and its own code."""

from __future__ import annotations

from octavo.errors import ConfigurationError
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.pooling.encoder import ClassifierSpec, EncoderLayer, EncoderNames, TextEncoderSpec, read_heads
from octavo.models.rope import read_rope

_PUBLISHED_NAMES = EncoderNames(
    prefixes=("nomic_bert.", "bert."),
    embedding_norm="emb_ln",
    layers="encoder.layers",
    qkv=("attn.Wqkv",),
    output="attn.out_proj",
    attention_norm="norm1",
    mlp_inner=("mlp.fc12", "mlp.fc11"),
    mlp_outer="mlp.fc2",
    mlp_norm="norm2",
)
_TRANSFORMERS_NAMES = EncoderNames(
    prefixes=("nomic_bert.",),
    layers="layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    attention_norm="post_attention_layernorm",
    mlp_inner=("mlp.gate_proj", "mlp.up_proj"),
    mlp_outer="mlp.down_proj",
    mlp_norm="post_mlp_layernorm",
)
# Where a config has both, Transformers' key wins.
_OLD_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
# The model's own code has these variants, and Transformers has not.
_VARIANTS = (
    *("moe_every_n_layers", "causal", "prenorm", "parallel_block", "use_rms_norm", "scale_attn_by_inverse_layer_idx"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved", "rotary_emb_scale_base"),
)


def describe(config: ConfigReader) -> TextEncoderSpec:
    config = _with_new_keys(config)
    width = config.size("hidden_size", 768)
    heads = read_heads(config, width, config.size("head_dim") if "head_dim" in config else None)
    length = config.size("max_position_embeddings", 2048)
    rope = read_rope(config.with_defaults(rope_theta=1000), heads.head_size, length)
    return TextEncoderSpec(
        vocabulary_size=config.size("vocab_size", 30_528),
        hidden_size=width,
        heads=heads,
        layers=(EncoderLayer(rope=rope),) * config.size("num_hidden_layers", 12),
        mlp_width=config.size("intermediate_size", 3072),
        activation=config.activation("hidden_act", "silu"),
        norm=NormSpec(config.number("layer_norm_eps", 1e-12), centers=True, bias=True),
        context_length=_unscaled_length(config, rope.context_length),
        names=(_PUBLISHED_NAMES, _TRANSFORMERS_NAMES),
        classifier=ClassifierSpec("nomic_bert.pooler.dense"),
        type_count=config.size("type_vocab_size", 2),
    )


def _with_new_keys(config: ConfigReader) -> ConfigReader:
    for key in _VARIANTS:
        if config.values.get(key):
            raise config.fault(key, "off (Octavo runs Nomic BERT as in nomic-embed-text v1 and v1.5)")
    config.require("scale_attn_weights", True, "in Nomic BERT")
    if config.number("rotary_emb_fraction", 1) != 1:
        raise config.fault("rotary_emb_fraction", "1")
    values = {new: config.values[old] for new, old in _OLD_KEYS.items() if old in config and new not in config}
    if "hidden_act" not in config:
        values["hidden_act"] = config.choice("activation_function", "swiglu", {"swiglu": "silu", "geglu": "gelu"})
    return config.with_values(**values)


def _unscaled_length(config: ConfigReader, length: int) -> int:
    """With that factor, the model's own code turns a text that is longer than it was trained on by another base."""
    if not config.values.get("rotary_scaling_factor"):
        return length
    trained_length = config.size("max_trained_positions", 2048)
    if (config.max_model_len or 0) > trained_length:
        raise ConfigurationError(
            f"Octavo does not apply the config's rotary_scaling_factor, which acts past {trained_length:,} tokens. "
            "Lower max_model_len, or pass --hf-overrides '{\"rotary_scaling_factor\": null}' to do without."
        )
    return min(length, trained_length)
