"""Every op, written as plainly as PyTorch allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo.ops.collectives import TensorGroup
from octavo.ops.interface import (
    Activation,
    AdapterRows,
    AttentionSpec,
    CacheSpec,
    ClampedSwiglu,
    ConvolutionSpec,
    DeltaRuleSpec,
    Expert,
    Integers,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RoutedExperts,
    Router,
    RouterSpec,
    RowLogprobs,
    StateLayer,
    Value,
)
from octavo.ops.reference import sampler
from octavo.ops.reference.activations import ACTIVATIONS, apply_gate
from octavo.ops.reference.adapters import ReferenceAdapterRows, ReferenceUpdates
from octavo.ops.reference.attention import ReferenceAttention, attend_packed, block_bytes, rotate
from octavo.ops.reference.norm import normalizer
from octavo.ops.reference.states import ReferenceConvolution, ReferenceDeltaRule
from octavo.ops.sample_request import SampleRequest
from octavo.weights.forms import Weight
from octavo.weights.rows import row_slices


class ReferenceOps(Ops):
    """It computes in float32. Between ops, tables have the type `dtype`."""

    def __init__(self, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> None:
        self.device = device or torch.device("cpu")
        self.dtype = dtype
        self._progress = 0

    @property
    def description(self) -> str:
        return "reference (PyTorch)" if self.device.type == "cpu" else f"reference (PyTorch, {self.device})"

    @property
    def progress(self) -> int:
        return self._progress

    def activate(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else super().activate()

    def gpu_memory(self) -> tuple[int, int] | None:
        return torch.cuda.mem_get_info(self.device) if self.device.type == "cuda" else None

    def matrix(self, weight: Weight) -> Weight:
        return weight.map_tensors(
            lambda tensor: tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        )

    def adapter_rows(
        self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32, *, in_graphs: bool = True
    ) -> AdapterRows:
        return ReferenceAdapterRows(self.device)

    def embedding(self, matrix: Weight, scale: float = 1.0, first_row: int | None = None) -> Layer:
        def look_up(token_ids: Tensor) -> Tensor:
            return (matrix.dequantize(token_ids.long()) * scale).to(self.dtype)

        if first_row is None:
            return look_up

        def look_up_own(token_ids: Tensor) -> Tensor:
            # No shape depends on the ids, so that a CUDA graph can hold this.
            rows = token_ids - first_row
            is_foreign = (rows < 0) | (rows >= matrix.shape[0])
            return look_up(rows.masked_fill(is_foreign, 0)).masked_fill(is_foreign[:, None], 0)

        return look_up_own

    def linear(self, projections: Sequence[Projection], activation: Activation = "identity") -> Layer:
        parts = [self._projector(projection) for projection in projections]
        return lambda x: ACTIVATIONS[activation](torch.cat([part(x) for part in parts], dim=1))

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Layer:
        project_gate, project_up = self._projector(gate), self._projector(up)
        return lambda x: ACTIVATIONS[activation](project_gate(x)) * project_up(x)

    def router(self, spec: RouterSpec, bias: Tensor | None = None, scales: Tensor | None = None) -> Router:
        bias, scales = (None if x is None else x.to(self.device, torch.float32, copy=True) for x in (bias, scales))

        def route(logits: Tensor) -> tuple[Tensor, Tensor]:
            scores = logits.float().softmax(1) if spec.scoring == "softmax" else logits.float().sigmoid()
            ranked = scores if bias is None else scores + bias
            if spec.top_group_count < spec.group_count:
                groups = ranked.unflatten(1, (spec.group_count, -1))
                totals = groups.topk(2).values.sum(2)
                dropped = totals.topk(spec.group_count - spec.top_group_count, largest=False).indices
                ranked = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
            indices = ranked.topk(spec.top_count).indices
            weights = scores.gather(1, indices)
            if spec.normalizes:
                weights = weights / (weights.sum(1, keepdim=True) + spec.epsilon)
            return indices.int(), weights if scales is None else weights * scales[indices]

        return route

    def experts(self, experts: Sequence[Expert], activation: Activation | ClampedSwiglu) -> RoutedExperts:
        layers = [[self._projector(projection) for projection in expert] for expert in experts]

        def mix(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
            chosen = indices.view(weights.shape)
            output = torch.zeros_like(x, dtype=torch.float32)
            for expert in chosen.unique().tolist():
                rows, columns = torch.where(chosen == expert)
                (gate, up, down), own = layers[expert], x[rows]
                output[rows] += down(apply_gate(activation, gate(own), up(own))) * weights[rows, columns, None]
            return output.to(x.dtype)

        return mix

    def norm(self, norm: Norm) -> Layer:
        normalize, width = normalizer(norm, self.device), len(norm.weight)
        return lambda x: normalize(x.unflatten(1, (-1, width))).flatten(1)

    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        normalize = normalizer(norm, self.device)

        def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            total = x + residual
            return normalize(total), total

        return add_norm

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def multiply(self, activation: Activation = "identity") -> Callable[[Value, Value], Value]:
        def multiply(gates: Tensor, x: Tensor) -> Tensor:
            runs: Tensor = x.flatten(1).unflatten(1, (gates.shape[1], -1))
            return (ACTIVATIONS[activation](gates.float())[..., None] * runs).reshape(x.shape).to(x.dtype)

        return multiply

    def scale(self, factor: float) -> Layer:
        return lambda x: x * factor

    def clamp(self, low: float, high: float) -> Layer:
        return lambda x: x.clamp(low, high)

    def select_columns(self, start: int, end: int) -> Layer:
        return lambda x: x[:, start:end].contiguous()

    def select_positions(self, axis_count: int) -> Callable[[Value, Value], Value]:
        return lambda positions, rows: positions.view(-1, axis_count)[rows.long()].flatten()

    def position_scales(self, strength: float, period: int) -> Layer:
        return lambda positions: 1 + strength * (positions[:, None] // period).float().log1p()

    def soft_cap(self, limit: float) -> Layer:
        return lambda x: torch.tanh(x.float() / limit) * limit

    def rotary_angles(self, frequencies: Tensor, scale: float, axes: Sequence[int] | None = None) -> Layer:
        frequencies = frequencies.to(self.device)
        axis_count, read_axes = max(axes or [0]) + 1, torch.tensor(axes or [0], device=self.device)

        def rotary_angles(positions: Tensor) -> Tensor:
            own = positions.view(-1, axis_count)[:, read_axes]
            angles = own.float() * frequencies
            return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

        return rotary_angles

    def paged_attention(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = (), sinks: Tensor | None = None
    ) -> PagedAttention:
        return ReferenceAttention(spec, cache, head_norms, sinks, self.device, self._advance)

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None = None) -> Callable[[Value, Value], Value]:
        normalize = (lambda heads: heads) if norm is None else normalizer(norm, self.device)
        shape = (spec.query_heads, spec.head_size)
        return lambda queries, angles: rotate(normalize(queries.float().unflatten(1, shape)), angles).to(queries.dtype)

    def packed_attention(
        self, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
    ) -> Callable[[Value, Value, Value], Value]:
        normalizers = [normalizer(norm, self.device) for norm in head_norms]
        return partial(attend_packed, spec, head_norms=normalizers, advance=self._advance)

    def convolution(self, spec: ConvolutionSpec, weight: Tensor, bias: Tensor | None, max_drafts: int) -> StateLayer:
        return ReferenceConvolution(spec, weight, bias, max_drafts, self.device)

    def delta_rule(self, spec: DeltaRuleSpec, decay_rates: Tensor, step_bias: Tensor, max_drafts: int) -> StateLayer:
        return ReferenceDeltaRule(spec, decay_rates, step_bias, max_drafts, self.device, self._advance)

    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        return block_bytes(spec, cache, is_on_gpu=False)

    def select_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return table[rows.long()]

    def replace_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return table.index_copy(0, rows.long(), values.reshape(len(rows), table.shape[1]))

    def join_rows(self, count: int) -> Layer:
        return lambda x: x.reshape(-1, count * x.shape[1])

    def sum_over(self, group: TensorGroup) -> Layer:
        return group.sum

    def join_columns(self, group: TensorGroup, widths: Sequence[int]) -> Layer:
        return lambda x: group.join_columns(x, widths)

    def program(self, forward: Callable[..., Value], input_count: int) -> Callable[..., Value]:
        def run(*inputs: Value) -> Value:
            return forward(*(torch.from_numpy(x).to(self.device) if isinstance(x, np.ndarray) else x for x in inputs))

        return run

    def from_tensor(self, table: Tensor) -> Tensor:
        return table.to(self.device, self.dtype).contiguous()

    def from_logits(self, table: Tensor) -> Tensor:
        return table.to(self.device, torch.float32)

    def to_tensor(self, table: Tensor) -> Tensor:
        return table.to(torch.float32, copy=True)

    def from_indices(self, integers: Integers) -> Tensor:
        return torch.from_numpy(integers).to(self.device)

    def to_indices(self, integers: Tensor) -> Tensor:
        return integers.long()

    def sample(self, logits: Tensor, sample_requests: Sequence[SampleRequest]) -> list[int]:
        self._advance()
        return [
            sampler.sample(logits[sample_request.row].float().cpu(), sample_request)
            for sample_request in sample_requests
        ]

    def logprobs(self, logits: Tensor, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        return [
            sampler.logprobs(logits[row].float().cpu(), token_id, top_count) for row, token_id, top_count in queries
        ]

    def _advance(self) -> None:
        self._progress += 1

    def _projector(self, projection: Projection) -> Layer:
        weight: Weight = projection.matrix
        bias = None if projection.bias is None else projection.bias.to(self.device, torch.float32, copy=True)
        updates = projection.updates
        assert updates is None or isinstance(updates, ReferenceUpdates)

        def multiply(x: Tensor, rows: slice) -> Tensor:
            self._advance()
            return x @ weight.dequantize(rows).T

        def project(x: Tensor) -> Tensor:
            wide = x.float()
            product = torch.cat([multiply(wide, rows) for rows in row_slices(*weight.shape)], dim=1)
            if updates is not None:
                updates.add_to(product, wide)
            return (product if bias is None else product + bias).to(x.dtype)

        return project
