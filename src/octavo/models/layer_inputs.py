"""Per-layer embeddings: each layer of Gemma 4's small models reads a short vector of its own for each token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.vocabulary import token_embedding
from octavo.ops.interface import Activation, Value

_GATE, _OUTPUT = "per_layer_input_gate", "per_layer_projection"


@dataclass(frozen=True)
class LayerInputs:
    vocabulary_size: int
    # Of one layer's vector.
    width: int
    activation: Activation

    def adaptable_shapes(self, hidden: int) -> dict[str, tuple[int, int]]:
        return {_GATE: (self.width, hidden), _OUTPUT: (hidden, self.width)}

    def build(
        self, builder: LayerBuilder, prefix: str, layer_count: int, hidden: int, norm: NormSpec
    ) -> Callable[[Value, Value], Value]:
        """token ids, their embeddings -> [tokens, layers * width]"""
        total, ops = layer_count * self.width, builder.ops
        # The two terms are added and divided by the root of 2. Their scales and the norm's weight take that factor.
        table = f"{prefix}embed_tokens_per_layer"
        look_up = token_embedding(builder, table, self.vocabulary_size, total, (self.width / 2) ** 0.5)
        project = builder.linear(f"{prefix}per_layer_model_projection", total, hidden, bias=False)
        stored = builder.read_norm(f"{prefix}per_layer_projection_norm", self.width, norm)
        # To divide the projection by the root of `hidden` before the norm is to multiply the epsilon by `hidden`.
        normalize = ops.norm(replace(stored, weight=stored.weight * 0.5**0.5, epsilon=stored.epsilon * hidden))
        return lambda token_ids, embedded: ops.add(normalize(project(embedded)), look_up(token_ids))

    def build_reader(
        self, builder: LayerBuilder, index: int, layer: str, hidden: int, norm: NormSpec
    ) -> Callable[[Value, Value], Value]:
        """The residual stream, all layers' inputs -> what that layer adds to the stream"""
        select = builder.ops.select_columns(index * self.width, (index + 1) * self.width)
        gate = builder.linear(f"{layer}.{_GATE}", self.width, hidden, bias=False)
        multiply = builder.ops.multiply(self.activation)
        project = builder.linear(f"{layer}.{_OUTPUT}", hidden, self.width, bias=False)
        normalize = builder.norm(f"{layer}.post_per_layer_input_norm", hidden, norm)
        return lambda residual, inputs: normalize(project(multiply(gate(residual), select(inputs))))
