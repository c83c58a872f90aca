"""Every op, written as plainly as PyTorch allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octavo.ops.collectives import TensorGroup
from octavo.ops.interface import (
    Activation,
    AdapterRows,
    AttentionSpec,
    CacheSpec,
    Expert,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RoutedExperts,
    Router,
    RowLogprobs,
    Value,
)
from octavo.ops.reference import sampler
from octavo.ops.reference.adapters import ReferenceAdapterRows, ReferenceUpdates
from octavo.ops.reference.attention import ReferenceAttention, attend_packed, block_bytes, rotate
from octavo.ops.reference.norm import normalizer
from octavo.ops.sample_request import SampleRequest
from octavo.weights.forms import Weight
from octavo.weights.rows import row_slices

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
}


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

    def adapter_rows(self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32) -> AdapterRows:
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

    def router(self, expert_count: int, top_count: int, normalizes: bool) -> Router:
        def route(logits: Tensor) -> tuple[Tensor, Tensor]:
            weights, indices = logits.float().softmax(1).topk(top_count)
            return indices.int(), weights / weights.sum(1, keepdim=True) if normalizes else weights

        return route

    def experts(self, experts: Sequence[Expert], activation: Activation) -> RoutedExperts:
        layers = [(self.gated_linear(gate, up, activation), self._projector(down)) for gate, up, down in experts]

        def mix(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
            chosen = indices.view(weights.shape)
            output = torch.zeros_like(x, dtype=torch.float32)
            for expert in chosen.unique().tolist():
                rows, columns = torch.where(chosen == expert)
                inner, outer = layers[expert]
                output[rows] += outer(inner(x[rows])) * weights[rows, columns, None]
            return output.to(x.dtype)

        return mix

    def norm(self, norm: Norm) -> Layer:
        return normalizer(norm, self.device)

    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        normalize = normalizer(norm, self.device)

        def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            total = x + residual
            return normalize(total), total

        return add_norm

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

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

    def paged_attention(self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        return ReferenceAttention(spec, cache, head_norms, self.device, self._advance)

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None = None) -> Callable[[Value, Value], Value]:
        normalize = (lambda heads: heads) if norm is None else normalizer(norm, self.device)
        shape = (spec.query_heads, spec.head_size)
        return lambda queries, angles: rotate(normalize(queries.float().unflatten(1, shape)), angles).to(queries.dtype)

    def packed_attention(self, spec: AttentionSpec) -> Callable[[Value, Value, Value], Value]:
        return partial(attend_packed, spec, advance=self._advance)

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
