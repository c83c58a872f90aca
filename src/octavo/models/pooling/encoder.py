"""The encoder that the families share: every token sees its whole text, or a window on both sides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch

from octavo.config.pooling import PoolingMode
from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.rope import Rope
from octavo.ops.interface import Activation, AttentionSpec, Batch, Integers, Norm, Value


@dataclass(frozen=True)
class EncoderNames:
    """Where an encoder's weights are in a checkpoint. The defaults are BERT's."""

    # A checkpoint with a head has one of these before the other names.
    prefixes: tuple[str, ...] = ("bert.",)
    # Heads for other jobs.
    ignored: tuple[str, ...] = ("cls.", "lm_head.")
    ignored_after_prefix: tuple[str, ...] = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.")
    words: str = "embeddings.word_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    # Only where a norm comes before each part of a layer, and not after each sum. The first layer then lacks its first.
    final_norm: str | None = None

    # In a layer. A single name for queries, keys and values means one fused matrix.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    # One projection, or the gate and up ones. The same name twice means one matrix, with the gate's rows first.
    mlp_inner: tuple[str, ...] = ("intermediate.dense",)
    mlp_outer: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class ClassifierSpec:
    """The head that classifies a text: a dense layer, an activation, perhaps a norm, and the output layer."""

    dense: str
    output: str = "classifier"
    mode: PoolingMode = "cls"
    dense_bias: bool = True
    # None for tanh.
    activation: Activation | None = None
    norm: str | None = None


@dataclass(frozen=True)
class EncoderLayer:
    window: int | None = None
    # Layers that have the same object share its angles.
    rope: Rope | None = None


@dataclass(frozen=True)
class TextEncoderSpec:
    vocabulary_size: int
    hidden_size: int
    heads: AttentionSpec
    layers: tuple[EncoderLayer, ...]
    mlp_width: int
    activation: Activation
    norm: NormSpec
    context_length: int
    # The first of these that fits the checkpoint is used.
    names: tuple[EncoderNames, ...]
    classifier: ClassifierSpec
    attention_bias: bool = False
    mlp_bias: bool = False
    # The rows of these two tables, or 0 for a model that has none.
    position_count: int = 0
    type_count: int = 0
    # RoBERTa gives this token the position of that number, and counts the others from the next.
    padding_id: int | None = None
    # Whether only `batch.output_rows` are wanted, and not every token.
    selects_rows: bool = False

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """No layer has a cache."""
        return ()

    @property
    def layer_caches(self) -> tuple[()]:
        return ()

    @property
    def packed_attention(self) -> list[AttentionSpec]:
        return [replace(self.heads, window=layer.window) for layer in self.layers]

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

    def build(self, builder: LayerBuilder) -> Encoder:
        return Encoder(builder, self)

    def read_norm(self, builder: LayerBuilder, module: str) -> Norm:
        # The first checkpoints kept TensorFlow's names.
        if not builder.checkpoint.has_tensor(f"{module}.gamma"):
            return builder.read_norm(module, self.hidden_size, self.norm)
        weight, bias = (builder.checkpoint.tensor(f"{module}.{name}", self.hidden_size) for name in ("gamma", "beta"))
        return Norm(weight.float().clone(), self.norm.epsilon, bias.float().clone(), centers=True)


def read_heads(config: ConfigReader, width: int, head_size: int | None = None) -> AttentionSpec:
    """Also refuses the keys that change the attention of any encoder in Transformers."""
    for key in ("is_decoder", "is_causal"):
        config.require(key, False, "in an encoder that embeds or scores")
    if config.values.get("per_layer_config"):
        raise config.fault("per_layer_config", "empty")
    heads = config.size("num_attention_heads", 12)
    if head_size is None and width % heads:
        raise config.fault("num_attention_heads", f"a divisor of the hidden size, {width}")
    size = head_size or width // heads
    return AttentionSpec(heads, heads, size, size**-0.5)


class _Block:
    def __init__(
        self, build: LayerBuilder, spec: TextEncoderSpec, names: EncoderNames, prefix: str, index: int
    ) -> None:
        width, heads, layer = spec.hidden_size, spec.packed_attention[index], f"{prefix}{names.layers}.{index}"
        self._qkv = build.qkv([f"{layer}.{name}" for name in names.qkv], heads, width, bias=spec.attention_bias)
        self._attention = build.packed_attention(heads)
        self._output = build.attention_output(f"{layer}.{names.output}", heads, width, bias=spec.attention_bias)
        inner, outer = [f"{layer}.{name}" for name in names.mlp_inner], f"{layer}.{names.mlp_outer}"
        self._mlp = build.mlp(inner, outer, (width, spec.mlp_width, width), spec.activation, bias=spec.mlp_bias)
        # Either way, a norm follows each sum. The difference is whether the residual goes on from its result.
        self._norms_residual = names.final_norm is None
        norms = [f"{layer}.{names.attention_norm}", f"{layer}.{names.mlp_norm}"]
        if names.final_norm is not None:
            is_last = index + 1 == len(spec.layers)
            following = names.final_norm if is_last else f"{names.layers}.{index + 1}.{names.attention_norm}"
            norms = [norms[1], prefix + following]
        self._after_attention, self._after_mlp = (build.ops.add_norm(spec.read_norm(build, name)) for name in norms)

    def attend(self, x: Value, angles: Value, starts: Value) -> Value:
        return self._attention(self._qkv(x), angles, starts)

    def feed_forward(self, attended: Value, residual: Value) -> tuple[Value, Value]:
        """The rest of the block, in which each token stands alone."""
        x, total = self._after_attention(self._output(attended), residual)
        x, total = self._after_mlp(self._mlp(x), x if self._norms_residual else total)
        return x, x if self._norms_residual else total


class Encoder:
    def __init__(self, build: LayerBuilder, spec: TextEncoderSpec) -> None:
        ops, width, (names, prefix) = build.ops, spec.hidden_size, _find_names(build, spec)
        for name in (*names.ignored, *(prefix + name for name in names.ignored_after_prefix)):
            build.ignore(name)
        self._ops, self._spec = ops, spec
        tables = [
            (names.words, spec.vocabulary_size),
            ("embeddings.token_type_embeddings", spec.type_count),
            ("embeddings.position_embeddings", spec.position_count),
        ]
        self._tables = [build.embedding(prefix + name, rows, width) if rows else None for name, rows in tables]
        norm = spec.read_norm(build, prefix + names.embedding_norm)
        self._sum_and_norm = _sum_and_norm(build, norm, sum(table is not None for table in self._tables))
        self._angles = {
            rope: ops.rotary_angles(rope.frequencies, rope.scale) if rope else ops.rotary_angles(torch.empty(0), 1.0)
            for rope in dict.fromkeys(layer.rope for layer in spec.layers)
        }
        self._blocks = [_Block(build, spec, names, prefix, index) for index in range(len(spec.layers))]

    def encode(self, batch: Batch, token_types: Value) -> Value:
        angles = {rope: layer(batch.positions) for rope, layer in self._angles.items()}
        pairs = zip(self._tables, (batch.token_ids, token_types, batch.positions), strict=True)
        x = residual = self._sum_and_norm([table(ids) for table, ids in pairs if table])  # [tokens, hidden]
        for block, layer in zip(self._blocks, self._spec.layers, strict=True):
            attended = block.attend(x, angles[layer.rope], batch.query_starts)
            if self._spec.selects_rows and block is self._blocks[-1]:
                attended, residual = (self._ops.select_rows(table, batch.output_rows) for table in (attended, residual))
            x, residual = block.feed_forward(attended, residual)
        return x


def _find_names(build: LayerBuilder, spec: TextEncoderSpec) -> tuple[EncoderNames, str]:
    """And their prefix. If none fit, the first are those that the error will give."""
    options = [
        (names, next((prefix for prefix in names.prefixes if build.has(prefix + names.words)), ""))
        for names in spec.names
    ]
    fitting = [(names, prefix) for names, prefix in options if build.has(f"{prefix}{names.layers}.0.{names.output}")]
    return (fitting or options)[0]


def _sum_and_norm(build: LayerBuilder, norm: Norm, count: int) -> Callable[[list[Value]], Value]:
    if count == 1:
        normalize = build.ops.norm(norm)
        return lambda tables: normalize(tables[0])
    add, add_norm = build.ops.add, build.ops.add_norm(norm)
    return lambda tables: add_norm(reduce(add, tables[:-1]), tables[-1])[0]
