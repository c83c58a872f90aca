"""What a family's file says of a decoder. It is known before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.models.rope import Rope
from octavo.ops.interface import Activation, AttentionSpec


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary_size: int
    hidden_size: int
    intermediate_size: int
    # One for each layer.
    attention: tuple[AttentionSpec, ...]
    rope: Rope
    activation: Activation
    norm_epsilon: float
    ties_embedding: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    @property
    def context_length(self) -> int:
        return self.rope.context_length
