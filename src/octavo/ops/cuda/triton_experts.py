"""A mixture of experts whose routing never leaves the device, so that a CUDA graph can hold it.

Each token has `top_count` neighbouring rows, one for each expert that it chose. Only the rows' numbers are sorted by
expert, and the products read each expert's weights where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_linear import Routes, TritonProduct
from octavo.ops.cuda.triton_rowwise import row_tile, triton_gated_activation
from octavo.ops.interface import Activation, ClampedSwiglu, Expert

_SORT_BLOCK = 1024


class TritonExperts:
    def __init__(self, target: Target, experts: Sequence[Expert], activation: Activation | ClampedSwiglu) -> None:
        """Raises NotImplementedError unless all the gates have one form, and likewise the ups and the downs."""
        self._count, self._dtype = len(experts), target.dtype
        self._products = [TritonProduct(target, projections) for projections in zip(*experts, strict=True)]
        self._gated_activation = triton_gated_activation(target, activation)

    def trial_tokens(self, top_count: int) -> list[int]:
        """A count for each variant of the products."""
        variants = (product.rows_of_variants(self._count, top_count) for product in self._products)
        return sorted({rows // top_count for counts in variants for rows in counts})

    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        (tokens, top_count), rows, count = weights.shape, indices.numel(), self._count
        if tokens != x.shape[0] or rows != tokens * top_count:
            raise ValueError("each token needs weights, and an expert for each weight")
        result = x.new_empty(x.shape)
        if tokens:
            (gate, up, down), x = self._products, x.to(self._dtype)
            routes = Routes(indices.contiguous().view(rows), indices.new_empty(rows), indices.new_empty(count + 1))
            _sort_rows[(count,)](*routes, rows, _SORT_BLOCK)
            parts = down(self._gated_activation(gate(x, routes), up(x, routes)), routes)
            grid, height, block = row_tile(*result.shape)
            _sum_experts[grid](parts, weights.contiguous(), result, *result.shape, top_count, height, block)
        return result


@triton.jit(do_not_specialize=["row_count"])
def _sort_rows(row_experts, sorted_rows, starts, row_count, BLOCK: tl.constexpr):
    """A program for each expert counts the rows that come before its own, and then lists those."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, row_count, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        earlier += (tl.load(row_experts + rows, mask=rows < row_count, other=expert) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    tl.store(starts + expert, end)
    for first in range(0, row_count, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        is_own = tl.load(row_experts + rows, mask=rows < row_count, other=-1) == expert
        tl.store(sorted_rows + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, rows, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, end)


@triton.jit(do_not_specialize=["token_count"])
def _sum_experts(
    parts, weights, result, token_count, width, TOP_COUNT: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr
):
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_inside = (tokens < token_count) & (columns < width)
    sums = tl.zeros((TOKENS, BLOCK), tl.float32)
    for rank in tl.static_range(TOP_COUNT):
        rows = tokens * TOP_COUNT + rank
        part = tl.load(parts + rows * width + columns, mask=is_inside, other=0.0).to(tl.float32)
        sums += part * tl.load(weights + rows, mask=tokens < token_count, other=0.0)
    tl.store(result + tokens * width + columns, sums.to(result.dtype.element_ty), mask=is_inside)
