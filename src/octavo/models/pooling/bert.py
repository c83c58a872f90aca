"""BERT and RoBERTa: learned positions, and a norm after each residual sum."""

from __future__ import annotations

from dataclasses import replace

from octavo.errors import ConfigurationError
from octavo.models.builder import NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.pooling.encoder import ClassifierSpec, EncoderLayer, EncoderNames, TextEncoderSpec, read_heads


def describe_bert(config: ConfigReader) -> TextEncoderSpec:
    return _describe(config, 30_522, None)


def describe_roberta(config: ConfigReader) -> TextEncoderSpec:
    padding_id = config.number("pad_token_id", 1)
    if padding_id % 1 or padding_id + 1 >= config.size("max_position_embeddings", 512):
        raise config.fault("pad_token_id", "an integer below the last position")
    spec = _describe(config, 50_265 if config.values["model_type"] == "roberta" else 30_522, int(padding_id))
    classifier = ClassifierSpec("classifier.dense", "classifier.out_proj")
    return replace(spec, names=(EncoderNames(prefixes=("roberta.",)),), classifier=classifier)


def _describe(config: ConfigReader, vocabulary_size: int, padding_id: int | None) -> TextEncoderSpec:
    config.choice("position_embedding_type", "absolute", {"absolute": None})
    width, position_count = config.size("hidden_size", 768), config.size("max_position_embeddings", 512)
    length = position_count - (0 if padding_id is None else padding_id + 1)
    if (config.max_model_len or 0) > length:
        raise ConfigurationError(f"The model has embeddings for {length:,} positions only. Lower max_model_len.")
    return TextEncoderSpec(
        vocabulary_size=config.size("vocab_size", vocabulary_size),
        hidden_size=width,
        heads=read_heads(config, width),
        layers=(EncoderLayer(),) * config.size("num_hidden_layers", 12),
        mlp_width=config.size("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        norm=NormSpec(config.number("layer_norm_eps", 1e-12), centers=True, bias=True),
        context_length=length,
        names=(EncoderNames(),),
        classifier=ClassifierSpec("bert.pooler.dense"),
        attention_bias=True,
        mlp_bias=True,
        position_count=position_count,
        type_count=config.size("type_vocab_size", 2),
        padding_id=padding_id,
    )
