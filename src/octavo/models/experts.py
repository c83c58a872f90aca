"""Mixtures of experts, as a block's feed-forward network or beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from octavo.models.builder import LayerBuilder, NormSpec
from octavo.models.config_reader import ConfigReader
from octavo.models.feed_forward import GatedMlp
from octavo.ops.interface import ClampedSwiglu, Layer, Norm, Projection, RouterSpec, Value


@dataclass(frozen=True)
class SharedExpert:
    """One that every token takes."""

    mlp: GatedMlp
    module: str
    # A module with one output, whose sigmoid multiplies the expert's result.
    gate: str | None = None

    def build_shard(self, builder: LayerBuilder, parent: str, hidden: int) -> Layer:
        mlp = self.mlp.build_shard(builder, f"{parent}.{self.module}", hidden)
        if self.gate is None:
            return mlp
        gate = builder.ops.linear([builder.projections.unquantized().rows(f"{parent}.{self.gate}", 1, hidden, False)])
        multiply = builder.ops.multiply("sigmoid")
        return lambda x: multiply(gate(x), mlp(x))


@dataclass(frozen=True)
class MixtureOfExperts:
    expert: GatedMlp
    routing: RouterSpec
    shared: SharedExpert | None = None
    # In place of the expert's own activation.
    clamped: ClampedSwiglu | None = None
    # Multiplies the weights of the chosen experts.
    scale: float = 1.0
    router_bias: bool = False

    # Names within the module. The router is the first of these that the checkpoint has.
    routers: tuple[str, ...] = ("gate",)
    # Likewise the list of experts. Stacked ones have the first name.
    lists: tuple[str, ...] = ("experts",)
    # Tensors with a number for each expert: one added to its score for the choice alone, and a factor of its weight.
    choice_bias: str | None = None
    expert_scales: str | None = None

    def build(self, builder: LayerBuilder, module: str, hidden: int) -> Layer:
        routed = self.build_routed(builder, module, hidden)
        if self.shared is None:
            return builder.summed(lambda x: routed(x, x))
        shared, add = self.shared.build_shard(builder, module, hidden), builder.ops.add
        return builder.summed(lambda x: add(routed(x, x), shared(x)))

    def build_routed(self, builder: LayerBuilder, module: str, hidden: int) -> Callable[[Value, Value], Value]:
        """The experts' input, the router's input -> this rank's term of the weighted sum"""
        ops, checkpoint, count, expert = builder.ops, builder.checkpoint, self.routing.expert_count, self.expert
        read = replace(builder.projections, adapted=None)
        routers = [f"{module}.{name}" for name in self.routers]
        router = next(filter(builder.has, routers), routers[0])
        # Never quantised while loading: it is tiny, and a small error picks another expert.
        matrix = ops.matrix(checkpoint.matrix(router, count, hidden))
        logits = ops.linear([Projection(matrix, read.bias(router, count, self.router_bias))])

        bias, scales = (
            None if name is None else checkpoint.tensor(f"{module}.{name}", count).float()
            for name in (self.choice_bias, self.expert_scales)
        )
        if self.scale != 1:
            scales = self.scale * (torch.ones(count) if scales is None else scales)
        route = ops.router(self.routing, bias, scales)

        lists = [f"{module}.{name}" for name in self.lists]
        listed = next((own for own in lists if builder.has(f"{own}.0.{expert.names[0]}")), lists[0])
        modules = [[f"{listed}.{index}.{name}" for name in expert.names] for index in range(count)]
        shard, sizes = read.shard_width(modules[0][2], expert.width, hidden), (hidden, expert.width, hidden)
        parts = [read.mlp(inner, outer, sizes, expert.bias, shard) for *inner, outer in modules]
        experts = ops.experts([(gate, up, down) for gate, up, down in parts], self.clamped or expert.activation)
        return lambda x, router_input: experts(x, *route(logits(router_input)))


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Gemma 4's. The experts and the router each take their own norm of the residual stream."""

    experts: MixtureOfExperts

    def build(self, builder: LayerBuilder, layer: str, hidden: int, norm: NormSpec) -> Callable[[Value, Value], Value]:
        """The MLP's result, the residual stream -> the sum of both branches"""
        names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        after_mlp, before, after = (builder.norm(f"{layer}.{name}", hidden, norm) for name in names)
        router_scales = builder.checkpoint.tensor(f"{layer}.router.scale", hidden).float() * hidden**-0.5
        router_norm = builder.ops.norm(Norm(router_scales, norm.epsilon))
        experts, add = builder.summed(self.experts.build_routed(builder, layer, hidden)), builder.ops.add
        return lambda x, residual: add(after_mlp(x), after(experts(before(residual), router_norm(residual))))


def read_routing(
    config: ConfigReader, count: int, *, normalizes: bool, top_key: str = "num_experts_per_tok"
) -> RouterSpec:
    top_count = config.size(top_key)
    if top_count > count:
        raise config.fault(top_key, f"at most the {count} experts")
    return RouterSpec(count, top_count, normalizes)
