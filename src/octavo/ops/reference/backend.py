"""Every op, written as plainly as PyTorch allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octavo.ops.draws import Draw
from octavo.ops.interface import (
    Activation,
    AttentionSpec,
    CacheSpec,
    Expert,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RowLogprobs,
    Value,
)
from octavo.ops.reference import sampler
from octavo.ops.reference.attention import ReferenceAttention, attend_packed
from octavo.ops.reference.norm import normalizer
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
    @property
    def description(self) -> str:
        return "reference (PyTorch)"

    def matrix(self, weight: Weight) -> Weight:
        return weight.map_tensors(torch.clone)

    def embedding(self, matrix: Weight, scale: float = 1.0) -> Layer:
        return lambda token_ids: matrix.dequantize(token_ids.long()) * scale

    def linear(self, projections: Sequence[Projection], activation: Activation = "identity") -> Layer:
        parts = [_projector(projection) for projection in projections]
        return lambda x: ACTIVATIONS[activation](torch.cat([part(x) for part in parts], dim=1))

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Layer:
        project_gate, project_up = _projector(gate), _projector(up)
        return lambda x: ACTIVATIONS[activation](project_gate(x)) * project_up(x)

    def experts(
        self, experts: Sequence[Expert], activation: Activation, top_count: int, normalizes: bool
    ) -> Callable[[Value, Value], Value]:
        layers = [(self.gated_linear(gate, up, activation), _projector(down)) for gate, up, down in experts]

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            weights, chosen = logits.float().softmax(1).topk(top_count)
            if normalizes:
                weights = weights / weights.sum(1, keepdim=True)
            output = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                rows, places = torch.where(chosen == expert)
                inner, outer = layers[expert]
                output[rows] += outer(inner(x[rows])) * weights[rows, places, None]
            return output

        return mix

    def norm(self, norm: Norm) -> Layer:
        return normalizer(norm)

    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        normalize = normalizer(norm)

        def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            total = x + residual
            return normalize(total), total

        return add_norm

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def soft_cap(self, limit: float) -> Layer:
        return lambda x: torch.tanh(x / limit) * limit

    def rotary_angles(self, frequencies: Tensor, scale: float, axes: Sequence[int] | None = None) -> Layer:
        def rotary_angles(positions: Tensor) -> Tensor:
            own = positions[:, None] if axes is None else positions.view(-1, max(axes) + 1)[:, list(axes)]
            angles = own.float() * frequencies
            return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

        return rotary_angles

    def paged_attention(self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        return ReferenceAttention(spec, cache, head_norms)

    def packed_attention(self, spec: AttentionSpec) -> Callable[[Value, Value, Value], Value]:
        return partial(attend_packed, spec)

    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        return 2 * cache.block_size * spec.kv_heads * spec.head_size * cache.dtype.itemsize

    def select_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return table[rows.long()]

    def replace_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return table.index_copy(0, rows.long(), values.reshape(len(rows), table.shape[1]))

    def join_rows(self, count: int) -> Layer:
        return lambda x: x.reshape(-1, count * x.shape[1])

    def program(self, forward: Callable[..., Value], input_count: int) -> Callable[..., Value]:
        def run(*inputs: Value) -> Value:
            return forward(*(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in inputs))

        return run

    def from_tensor(self, table: Tensor) -> Tensor:
        return table.float()

    def to_tensor(self, table: Tensor) -> Tensor:
        return table.to(torch.float32, copy=True)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [sampler.sample(logits[draw.row], draw) for draw in draws]

    def logprobs(self, logits: Tensor, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        return [sampler.logprobs(logits[row], token_id, top_count) for row, token_id, top_count in queries]


def _projector(projection: Projection) -> Callable[[Tensor], Tensor]:
    weight: Weight = projection.matrix
    bias = None if projection.bias is None else projection.bias.to(torch.float32, copy=True)

    def project(x: Tensor) -> Tensor:
        product = torch.cat([x @ weight.dequantize(rows).T for rows in row_slices(*weight.shape)], dim=1)
        return product if bias is None else product + bias

    return project
