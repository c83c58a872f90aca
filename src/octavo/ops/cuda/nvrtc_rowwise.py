"""Norms and gated activations with no Triton, each in one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from octavo.ops.cuda.nvrtc_modules import THREADS, Launch, load_kernels
from octavo.ops.cuda.shapes import require_alike, require_width
from octavo.ops.cuda.target import Target
from octavo.ops.interface import Activation, Layer, Norm

# For each thread of the gate's kernel.
_COLUMNS_AT_ONCE = 4


def nvrtc_norm(target: Target, norm: Norm) -> Layer:
    normalize, width = _normalizer(target, norm), len(norm.weight)
    return lambda x: normalize(x if x.shape[1] % width else x.reshape(-1, width), None, None).view(x.shape)


def nvrtc_add_norm(target: Target, norm: Norm) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    normalize = _normalizer(target, norm)

    def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        require_alike(x, residual)
        total = x.new_empty(x.shape)
        return normalize(x, residual.contiguous(), total), total

    return add_norm


def nvrtc_gated_activation(target: Target, activation: Activation) -> Callable[[Tensor, Tensor], Tensor]:
    (_, launch), number = _load(target), get_args(Activation).index(activation)

    def gated_activation(gate: Tensor, up: Tensor) -> Tensor:
        require_alike(gate, up)
        (rows, width), result = gate.shape, gate.new_empty(gate.shape)
        grid = (rows, -(-width // (THREADS * _COLUMNS_AT_ONCE)))
        launch(grid, gate, up, result, gate.stride(0), up.stride(0), width, number)
        return result

    return gated_activation


def _normalizer(target: Target, norm: Norm) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    (launch, _), width = _load(target), len(norm.weight)
    weight, bias = (
        None if part is None else part.to(target.device, torch.float32, copy=True).contiguous()
        for part in (norm.weight, norm.bias)
    )

    def normalize(x: Tensor, residual: Tensor | None, total: Tensor | None) -> Tensor:
        require_width(x, width)
        result = x.new_empty(x.shape)
        settings = (width, float(norm.epsilon), int(norm.centers))
        launch((len(x),), x.contiguous(), residual, result, total, weight, bias, *settings)
        return result

    return normalize


def _load(target: Target) -> list[Launch]:
    return load_kernels(target.device, "rowwise.cu", ("normalize", "gate"), {"INPUT": target.dtype})
