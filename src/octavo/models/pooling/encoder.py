"""BERT and RoBERTa: every token sees its whole text, and a norm follows each residual sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from octavo.errors import ConfigurationError
from octavo.models.builder import LayerBuilder
from octavo.models.config_reader import ConfigReader
from octavo.ops.interface import Activation, AttentionSpec, Batch, Integers, Norm, Value

_WORDS = "embeddings.word_embeddings"
# Heads for other jobs, and tables that follow from the config.
_IGNORED = ("cls.", "lm_head.")
_IGNORED_AFTER_PREFIX = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.")


@dataclass(frozen=True)
class TextEncoderSpec:
    vocabulary_size: int
    hidden_size: int
    depth: int
    heads: AttentionSpec
    mlp_width: int
    activation: Activation
    epsilon: float
    position_count: int
    type_count: int
    # Where the weights are if the checkpoint has a head.
    prefix: str
    # The two layers of the head that classifies a text, with a tanh between them.
    classifier: tuple[str, str]
    # RoBERTa gives this token the position of that number, and counts the others from the next.
    padding_id: int | None = None
    # Whether only `batch.output_rows` are wanted, and not every token.
    selects_rows: bool = False

    @property
    def context_length(self) -> int:
        return self.position_count - (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """No layer has a cache."""
        return ()

    @property
    def layer_caches(self) -> tuple[()]:
        return ()

    @property
    def marks_second_text(self) -> bool:
        return self.padding_id is None and self.type_count > 1

    def positions(self, token_ids: Integers, starts: Integers) -> Integers:
        """For texts that are packed end to end."""
        is_counted = np.ones(len(token_ids), bool) if self.padding_id is None else token_ids != self.padding_id
        totals = np.concatenate([[0], np.cumsum(is_counted)])
        counts = (totals[1:] - np.repeat(totals[starts[:-1]], np.diff(starts))) * is_counted
        positions: Integers = (counts + (-1 if self.padding_id is None else self.padding_id)).astype(np.int32)
        return positions

    def build(self, builder: LayerBuilder) -> Bert:
        return Bert(builder, self)


def describe_bert(config: ConfigReader) -> TextEncoderSpec:
    return _describe(config, 30_522, None)


def describe_roberta(config: ConfigReader) -> TextEncoderSpec:
    padding_id = config.number("pad_token_id", 1)
    if padding_id % 1 or padding_id + 1 >= config.size("max_position_embeddings", 512):
        raise config.fault("pad_token_id", "an integer below the last position")
    spec = _describe(config, 50_265 if config.values["model_type"] == "roberta" else 30_522, int(padding_id))
    return replace(spec, prefix="roberta.", classifier=("classifier.dense", "classifier.out_proj"))


def _describe(config: ConfigReader, vocabulary_size: int, padding_id: int | None) -> TextEncoderSpec:
    config.choice("position_embedding_type", "absolute", {"absolute": None})
    for key in ("is_decoder", "is_causal"):
        config.require(key, False, "in an encoder that embeds or scores")
    if config.values.get("per_layer_config"):
        raise config.fault("per_layer_config", "empty")
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    if width % heads:
        raise config.fault("num_attention_heads", f"a divisor of the hidden size, {width}")
    spec = TextEncoderSpec(
        vocabulary_size=config.size("vocab_size", vocabulary_size),
        hidden_size=width,
        depth=config.size("num_hidden_layers", 12),
        heads=AttentionSpec(heads, heads, width // heads, (width // heads) ** -0.5),
        mlp_width=config.size("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        epsilon=config.number("layer_norm_eps", 1e-12),
        position_count=config.size("max_position_embeddings", 512),
        type_count=config.size("type_vocab_size", 2),
        prefix="bert.",
        classifier=("bert.pooler.dense", "classifier"),
        padding_id=padding_id,
    )
    if (config.max_model_len or 0) > spec.context_length:
        raise ConfigurationError(
            f"The model has embeddings for {spec.context_length:,} positions only. Lower max_model_len."
        )
    return spec


ENCODER_FAMILIES: dict[str, Callable[[ConfigReader], TextEncoderSpec]] = {
    "bert": describe_bert,
    "roberta": describe_roberta,
    "xlm-roberta": describe_roberta,
}


class _Block:
    def __init__(self, build: LayerBuilder, spec: TextEncoderSpec, layer: str) -> None:
        width, heads = spec.hidden_size, spec.heads
        modules = [f"{layer}.attention.self.{name}" for name in ("query", "key", "value")]
        self._qkv = build.qkv(modules, heads, width, bias=True)
        self._attention = build.packed_attention(heads)
        self._output = build.attention_output(f"{layer}.attention.output.dense", heads, width, bias=True)
        self._attention_norm = build.ops.add_norm(_read_norm(build, spec, f"{layer}.attention.output"))
        sizes = (width, spec.mlp_width, width)
        inner, outer = f"{layer}.intermediate.dense", f"{layer}.output.dense"
        self._mlp = build.mlp([inner], outer, sizes, spec.activation, bias=True)
        self._mlp_norm = build.ops.add_norm(_read_norm(build, spec, f"{layer}.output"))

    def attend(self, x: Value, angles: Value, starts: Value) -> Value:
        return self._attention(self._qkv(x), angles, starts)

    def feed_forward(self, attended: Value, x: Value) -> Value:
        """The rest of the block, in which each token stands alone."""
        x = self._attention_norm(self._output(attended), x)[0]
        return self._mlp_norm(self._mlp(x), x)[0]


class Bert:
    def __init__(self, build: LayerBuilder, spec: TextEncoderSpec) -> None:
        prefix, width = spec.prefix if build.has(spec.prefix + _WORDS) else "", spec.hidden_size
        for name in (*_IGNORED, *(prefix + name for name in _IGNORED_AFTER_PREFIX)):
            build.ignore(name)
        self._ops = build.ops
        self._selects_rows = spec.selects_rows
        self._words = build.embedding(prefix + _WORDS, spec.vocabulary_size, width)
        self._positions = build.embedding(f"{prefix}embeddings.position_embeddings", spec.position_count, width)
        self._types = build.embedding(f"{prefix}embeddings.token_type_embeddings", spec.type_count, width)
        self._norm = build.ops.add_norm(_read_norm(build, spec, f"{prefix}embeddings"))
        self._no_angles = build.ops.rotary_angles(torch.empty(0), 1.0)
        self._blocks = [_Block(build, spec, f"{prefix}encoder.layer.{index}") for index in range(spec.depth)]

    def encode(self, batch: Batch, token_types: Value) -> Value:
        ops, starts, angles = self._ops, batch.query_starts, self._no_angles(batch.positions)
        x = ops.add(self._words(batch.token_ids), self._types(token_types))
        x = self._norm(x, self._positions(batch.positions))[0]  # [tokens, hidden]
        *blocks, last = self._blocks
        for block in blocks:
            x = block.feed_forward(block.attend(x, angles, starts), x)
        attended = last.attend(x, angles, starts)
        if self._selects_rows:
            attended, x = (ops.select_rows(table, batch.output_rows) for table in (attended, x))
        return last.feed_forward(attended, x)


def _read_norm(build: LayerBuilder, spec: TextEncoderSpec, parent: str) -> Norm:
    module = f"{parent}.LayerNorm"
    # The first checkpoints kept TensorFlow's names.
    names = ("gamma", "beta") if build.checkpoint.has_tensor(f"{module}.gamma") else ("weight", "bias")
    weight, bias = (build.checkpoint.tensor(f"{module}.{name}", spec.hidden_size).float() for name in names)
    return Norm(weight.clone(), spec.epsilon, bias.clone(), centers=True)
