"""The dense kinds of feed-forward network. Each is a description that can build its layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from octavo.models.builder import LayerBuilder
from octavo.ops.interface import Activation, Layer


class FeedForward(Protocol):
    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer: ...


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: Activation
    bias: bool = False
    # Gate, up and down. One name for the first two means one matrix, with the gate's rows first.
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        return builder.summed(self.build_shard(builder, module, hidden))

    def build_shard(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        *inner, down = (f"{module}.{name}" for name in self.names)
        return builder.mlp_shard(inner, down, (hidden, self.width, hidden), self.activation, bias=self.bias)


@dataclass(frozen=True)
class PlainMlp:
    width: int
    activation: Activation
    bias: bool = True
    names: tuple[str, str] = ("fc1", "fc2")

    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        up, down = (f"{module}.{name}" for name in self.names)
        return builder.mlp([up], down, (hidden, self.width, hidden), self.activation, bias=self.bias)
