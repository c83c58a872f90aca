"""Matrix products on a GPU: cuBLAS for floats, and Triton or PyTorch for packed weights."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from octavo.ops.choice import Kernel
from octavo.ops.cuda.target import Target
from octavo.ops.interface import Layer, Projection
from octavo.weights.forms import FloatWeight, IntegerWeight, QuantizedWeight, Weight
from octavo.weights.fusing import stack_rows
from octavo.weights.rows import row_slices

# Large enough that launches do not dominate, and small beside a GPU's memory.
_VALUES_AT_ONCE = 1 << 24


def fuse(projections: Sequence[Projection]) -> Sequence[Projection]:
    """One product in place of several, if the weights are alike."""
    weight = stack_rows([projection.matrix for projection in projections])
    biases = [projection.bias for projection in projections if projection.bias is not None]
    if weight is None or 0 < len(biases) < len(projections):
        return projections
    return [Projection(weight, torch.cat([bias.float() for bias in biases]) if biases else None)]


def form_of(projection: Projection) -> Hashable:
    """All that a kernel may depend on, the values apart."""
    weight: Weight = projection.matrix
    common = (type(weight), weight.shape, projection.bias is None)
    if not isinstance(weight, QuantizedWeight):
        return common
    groups = tuple((level.size, level.values.dtype) for level in weight.all_groups())
    codes = (weight.bits, len(weight.offsets)) if isinstance(weight, IntegerWeight) else None
    return *common, groups, codes, weight.codes.shape[1], weight.columns, weight.input_order is None


def projector(kernel: Kernel, target: Target, projection: Projection) -> Layer:
    weight: Weight = projection.matrix
    if kernel == "triton":
        from octavo.ops.cuda.triton_linear import triton_projector

        return triton_projector(target, projection)
    bias = None if projection.bias is None else projection.bias.to(target.device, target.dtype, copy=True)
    if isinstance(weight, FloatWeight):
        values = weight.values
        return lambda x: functional.linear(x, values, bias)

    def project(x: Tensor) -> Tensor:
        """The weight stays packed, and a slice at a time is widened."""
        slices = row_slices(*weight.shape, _VALUES_AT_ONCE)
        product = torch.cat([functional.linear(x, weight.dequantize(rows).to(x.dtype)) for rows in slices], dim=1)
        return product if bias is None else product + bias

    return project
