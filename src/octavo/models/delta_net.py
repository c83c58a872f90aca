"""The gated delta net as a mixer: a short convolution, the delta rule, and a gated norm of each head."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from octavo.models.mixer import BuildContext, ForwardContext, RecurrentSpec
from octavo.models.shards import cut, shard_states
from octavo.ops.interface import Activation, ConvolutionSpec, DeltaRuleSpec, Integers, Layer, Projection, Value

_MODULE = "linear_attn"


@dataclass(frozen=True)
class DeltaNet(RecurrentSpec):
    rule: DeltaRuleSpec
    kernel_width: int
    activation: Activation
    # Qwen3-Next's layout: two matrices, in which the rows of each key head and of its value heads lie together.
    is_fused: bool = False

    @property
    def states(self) -> tuple[ConvolutionSpec, DeltaRuleSpec]:
        return ConvolutionSpec(self.rule.qkv_width, self.kernel_width, self.activation), self.rule

    @property
    def input_widths(self) -> dict[str, int]:
        qkv, heads = self.rule.qkv_width, self.rule.value_heads
        values = heads * self.rule.value_size
        if self.is_fused:
            return {"in_proj_qkvz": qkv + values, "in_proj_ba": 2 * heads}
        return {"in_proj_qkv": qkv, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}

    def adaptable_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        shapes = {f"{_MODULE}.{name}": (width, hidden_size) for name, width in self.input_widths.items()}
        return shapes | {f"{_MODULE}.out_proj": (hidden_size, self.rule.value_heads * self.rule.value_size)}

    def build(self, context: BuildContext) -> DeltaNetMixer:
        return DeltaNetMixer(self, context)


@dataclass(frozen=True)
class _Rows:
    """Where some key heads and their value heads are, in the unfused tensors."""

    qkv: Integers
    values: Integers
    heads: Integers

    @classmethod
    def of(cls, rule: DeltaRuleSpec, keys: slice, heads: Integers) -> _Rows:
        key_width = rule.key_heads * rule.key_size
        queries = _numbers(key_width)[keys.start * rule.key_size : keys.stop * rule.key_size]
        values = _numbers(rule.value_heads, rule.value_size)[heads].flatten()
        return cls(np.concatenate([queries, key_width + queries, 2 * key_width + values]), values, heads)


class DeltaNetMixer:
    def __init__(self, spec: DeltaNet, context: BuildContext) -> None:
        builder, rule, module = context.builder, spec.rule, f"{context.path}.{_MODULE}"
        ops, tensor, parallel_rank = builder.ops, builder.checkpoint.tensor, builder.parallel_rank
        own_convolution, own_rule = shard_states(spec.states, parallel_rank)
        assert isinstance(own_convolution, ConvolutionSpec) and isinstance(own_rule, DeltaRuleSpec)
        keys = cut(rule.key_heads, parallel_rank.tensor_size)[parallel_rank.tensor_rank]
        # [key heads, value heads of each], in Transformers' order.
        grid = _numbers(rule.key_heads, rule.value_heads // rule.key_heads)
        if rule.cycles_key_heads:
            rows = _Rows.of(rule, keys, _numbers(*grid.T.shape)[:, keys].flatten())
        else:
            rows = _Rows.of(rule, keys, grid[keys].flatten())
        order = _Rows.of(rule, slice(0, rule.key_heads), (grid.T if rule.cycles_key_heads else grid).flatten())

        qkv, output_gates, *gates = _read_inputs(spec, module, context, rows, order)
        self._qkv, self._output_gates, self._gates = ops.linear([qkv]), ops.linear([output_gates]), ops.linear(gates)
        kernel = tensor(f"{module}.conv1d.weight", rule.qkv_width, 1, spec.kernel_width)
        self._convolve = builder.convolution(own_convolution, kernel[rows.qkv, 0].float())
        logs, step_bias = (tensor(f"{module}.{name}", rule.value_heads)[rows.heads] for name in ("A_log", "dt_bias"))
        self._recur = builder.delta_rule(own_rule, logs.float().exp(), step_bias.float())
        # Unlike the model's other norms, it is stored as it is used.
        self._norm = builder.norm(f"{module}.norm", rule.value_size, replace(context.norm, offset=0))
        self._apply_gates = ops.multiply("silu")
        self._output = _read_output(f"{module}.out_proj", context, rows.values, order.values)

    def mix(self, x: Value, context: ForwardContext) -> Value:
        qkv = self._convolve(self._qkv(x), batch=context.batch)
        mixed = self._recur(qkv, self._gates(x), batch=context.batch)
        return self._apply_gates(self._output_gates(x), self._norm(mixed))  # [tokens, value heads * value size]

    def project(self, mixed: Value) -> Value:
        return self._output(mixed)


def _read_inputs(spec: DeltaNet, module: str, context: BuildContext, rows: _Rows, order: _Rows) -> list[Projection]:
    """Those of q, k and v together, of z, of b and of a."""
    read, rule, widths = context.builder.projections, spec.rule, spec.input_widths
    readers = [read, read, read.unquantized(), read.unquantized()]
    names, own = list(widths), [rows.qkv, rows.values, rows.heads, rows.heads]
    orders: list[Integers | None] = [order.qkv, order.values, order.heads, order.heads]
    if spec.is_fused:
        group, size = rule.value_heads // rule.key_heads, rule.key_size
        borders = [size, 2 * size, 2 * size + group * rule.value_size]
        first, second = (_numbers(width).reshape(rule.key_heads, -1) for width in widths.values())
        *qkv, z = (part.flatten() for part in np.split(first, borders, axis=1))
        places = [np.concatenate(qkv), z, second[:, :group].flatten(), second[:, group:].flatten()]
        names, orders = [names[0], names[0], names[1], names[1]], [None] * 4
        own = [place[chosen] for place, chosen in zip(places, own, strict=True)]
    return [
        reader.rows(f"{module}.{name}", widths[name], context.hidden_size, False, chosen, own_order)
        for reader, name, chosen, own_order in zip(readers, names, own, orders, strict=True)
    ]


def _read_output(module: str, context: BuildContext, columns: Integers, order: Integers) -> Layer:
    """Where value heads cycle through the key heads, a rank has several runs of the columns, and a product for each."""
    builder, ops = context.output_builder, context.builder.ops
    runs = [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)]
    products = [
        ops.linear([builder.projections.columns(module, context.hidden_size, len(order), False, run, order)])
        for run in runs
    ]
    if len(runs) == 1:
        return builder.summed(products[0])
    selections = [ops.select_columns(part.start, part.stop) for part in cut(len(columns), len(runs))]
    pairs = list(zip(products, selections, strict=True))
    return builder.summed(lambda x: reduce(ops.add, (product(select(x)) for product, select in pairs)))


def _numbers(*shape: int) -> Integers:
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
