"""Matrix products on a GPU: cuBLAS for floats, and for packed weights the first kernel that passes a check."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from octavo.ops.choice import Choice, Kernel
from octavo.ops.cuda.checks import KernelChecks, noise, require_close
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.weight_arguments import multiplies_in_float8
from octavo.ops.cuda.widening import VALUES_AT_ONCE, WideningProduct
from octavo.ops.interface import Layer, Projection
from octavo.ops.reference.backend import ReferenceOps
from octavo.weights.forms import FloatWeight, IntegerWeight, QuantizedWeight, Weight
from octavo.weights.fusing import stack_rows

# With more rows than this, a product is bound by arithmetic, and it pays to convert an operand first.
LARGE_ROWS = 256


class Product(Protocol):
    @property
    def trial_rows(self) -> Sequence[int]:
        """A count of rows for each variant of its kernel."""

    def __call__(self, x: Tensor) -> Tensor: ...


class ProductBinder:
    def __init__(self, target: Target, choice: Choice, checks: KernelChecks) -> None:
        self._target = target
        self._choice = choice
        self._checks = checks

    def bind(self, projection: Projection) -> Layer:
        """The layer takes the type of the activations."""
        target, weight = self._target, projection.matrix
        if isinstance(weight, FloatWeight):
            if target.result_dtype(projection) != target.dtype:
                return WideningProduct(target, projection, lambda rows: weight.values[rows])
            bias = None if projection.bias is None else projection.bias.to(target.device, target.dtype, copy=True)
            return lambda x: functional.linear(x, weight.values, bias)

        kernel = self._choose("products", projection, self._choice.products)
        small = make_product(kernel, target, projection)
        others = [own for own in self._choice.large_products if own != "float8" or multiplies_in_float8(weight)]
        if kernel != "triton" or not others:
            return small
        large = make_product(self._choose("large products", projection, (*others, kernel)), target, projection)
        return lambda x: (large if len(x) > LARGE_ROWS else small)(x)

    def _choose(self, kind: str, projection: Projection, candidates: Sequence[Kernel]) -> Kernel:
        def trial(kernel: Kernel) -> None:
            target = self._target
            product = make_product(kernel, target, projection)
            x = noise(max(product.trial_rows), projection.matrix.shape[1], target.device, target.dtype)
            expected = ReferenceOps(target.device).linear([projection])(x.float())
            narrowest = torch.float8_e4m3fn if kernel == "float8" else target.dtype
            for rows in product.trial_rows:
                require_close(product(x[:rows]), expected[:rows], narrowest)

        return self._checks.first_that_works(kind, form_of(projection), candidates, trial)


def make_product(kernel: Kernel, target: Target, projection: Projection) -> Product:
    if kernel == "triton":
        from octavo.ops.cuda.triton_linear import TritonProduct

        return TritonProduct(target, [projection])
    if kernel == "float8":
        from octavo.ops.cuda.triton_float8 import Float8Product

        return Float8Product(target, projection)
    if kernel == "nvrtc":
        from octavo.ops.cuda.nvrtc_linear import NvrtcProduct

        return NvrtcProduct(target, projection)
    # PyTorch's ops go through several tables of float32.
    weight: Weight = projection.matrix
    return WideningProduct(
        target, projection, lambda rows: weight.dequantize(rows).to(target.dtype), VALUES_AT_ONCE // 4
    )


def fuse(projections: Sequence[Projection]) -> Sequence[Projection]:
    """One product in place of several, if the weights are alike."""
    weight = stack_rows([projection.matrix for projection in projections])
    biases = [projection.bias for projection in projections if projection.bias is not None]
    if weight is None or 0 < len(biases) < len(projections):
        return projections
    return [
        replace(projections[0], matrix=weight, bias=torch.cat([bias.float() for bias in biases]) if biases else None)
    ]


def form_of(projection: Projection) -> Hashable:
    """All that a kernel may depend on, the values apart."""
    weight: Weight = projection.matrix
    common = (type(weight), weight.shape, projection.bias is None, projection.feeds_residual)
    if not isinstance(weight, QuantizedWeight):
        return common
    groups = tuple((level.size, level.values.dtype) for level in weight.all_groups())
    codes = (weight.bits, len(weight.offsets)) if isinstance(weight, IntegerWeight) else None
    return *common, groups, codes, weight.codes.shape[1], weight.columns, weight.input_order is None
