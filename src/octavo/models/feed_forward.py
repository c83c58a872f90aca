"""The kinds of feed-forward network. Each is a description that can build its layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from octavo.models.builder import LayerBuilder
from octavo.ops.interface import Activation, Layer, RouterSpec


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
        *inner, down = (f"{module}.{name}" for name in self.names)
        return builder.mlp(inner, down, (hidden, self.width, hidden), self.activation, bias=self.bias)


@dataclass(frozen=True)
class PlainMlp:
    width: int
    activation: Activation
    bias: bool = True
    names: tuple[str, str] = ("fc1", "fc2")

    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        up, down = (f"{module}.{name}" for name in self.names)
        return builder.mlp([up], down, (hidden, self.width, hidden), self.activation, bias=self.bias)


@dataclass(frozen=True)
class MixtureOfExperts:
    expert: GatedMlp
    count: int
    top_count: int
    # Whether the weights of a token's chosen experts add up to 1.
    normalizes: bool

    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        logits = builder.router_logits(f"{module}.gate", self.count, hidden)
        modules = [[f"{module}.experts.{index}.{name}" for name in self.expert.names] for index in range(self.count)]
        experts = builder.experts(modules, self.expert.width, hidden, self.expert.activation)
        route = builder.ops.router(RouterSpec(self.count, self.top_count, self.normalizes))
        return lambda x: experts(x, *route(logits(x)))
