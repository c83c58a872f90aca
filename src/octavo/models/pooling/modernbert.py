"""ModernBERT: a norm before each part of a layer, a gated MLP, mostly windowed layers, and a rope for each kind."""

from __future__ import annotations

from octavo.config.pooling import PoolingMode
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.pooling.encoder import ClassifierSpec, EncoderLayer, EncoderNames, TextEncoderSpec, read_heads
from octavo.models.rope import Rope, read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MODES: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean"}
_NAMES = EncoderNames(
    prefixes=("model.",),
    ignored=("head.", "decoder."),
    ignored_after_prefix=(),
    words="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    layers="layers",
    final_norm="final_norm",
    qkv=("attn.Wqkv",),
    output="attn.Wo",
    attention_norm="attn_norm",
    mlp_inner=("mlp.Wi", "mlp.Wi"),
    mlp_outer="mlp.Wo",
    mlp_norm="mlp_norm",
)


def describe(config: ConfigReader) -> TextEncoderSpec:
    width = config.size("hidden_size", 768)
    heads = read_heads(config, width)
    full_base = config.positive("global_rope_theta", 160_000)
    # Transformers 4 takes a null for the base of the full layers.
    local_base = config.with_defaults(local_rope_theta=10_000).positive("local_rope_theta", full_base)
    full_rope = _read_rope(config, _FULL, full_base, heads.head_size)
    # A token sees this many on each side.
    reach = config.size("sliding_window") if "sliding_window" in config else config.size("local_attention", 128) // 2
    kinds = {
        _FULL: EncoderLayer(None, full_rope),
        _SLIDING: EncoderLayer(reach + 1, _read_rope(config, _SLIDING, local_base, heads.head_size)),
    }
    return TextEncoderSpec(
        vocabulary_size=config.size("vocab_size", 50_368),
        hidden_size=width,
        heads=heads,
        layers=tuple(kinds[kind] for kind in _layer_types(config)),
        mlp_width=config.size("intermediate_size", 1152),
        activation=config.activation("hidden_activation", "gelu"),
        norm=NormSpec(config.number("norm_eps", 1e-5), centers=True, bias=config.flag("norm_bias", False)),
        context_length=full_rope.context_length,
        names=(_NAMES,),
        classifier=ClassifierSpec(
            "head.dense",
            mode=config.choice("classifier_pooling", "cls", _MODES),
            dense_bias=config.flag("classifier_bias", False),
            activation=config.activation("classifier_activation", "gelu"),
            norm="head.norm",
        ),
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )


def _layer_types(config: ConfigReader) -> list[str]:
    count = config.size("num_hidden_layers", 22)
    if "layer_types" not in config:
        return [_SLIDING if layer % config.size("global_attn_every_n_layers", 3) else _FULL for layer in range(count)]
    kinds = config.values["layer_types"]
    if not isinstance(kinds, list) or len(kinds) < count or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise config.fault("layer_types", f"a list of {count}, each {_FULL} or {_SLIDING}")
    return kinds[:count]


def _read_rope(config: ConfigReader, kind: str, base: float, head_size: int) -> Rope:
    """A rope_scaling is for both kinds of layer."""
    ropes = config.section("rope_parameters")
    if ropes.values.keys() - {_FULL, _SLIDING}:
        raise config.fault("rope_parameters", f"split into {_FULL} and {_SLIDING}")
    parameters = ropes.section(kind).values | config.section("rope_scaling").values
    own = config.with_values(
        rope_theta=base, rope_parameters=parameters, rope_scaling=None, original_max_position_embeddings=None
    )
    return read_rope(own, head_size, config.size("max_position_embeddings", 8192))
