"""The matrices that have a row for each token of the vocabulary. A rank has a shard of their rows."""

from __future__ import annotations

import torch

from octavo.models.builder import LayerBuilder
from octavo.models.shards import cut, length
from octavo.ops.interface import Layer, Matrix, Projection
from octavo.weights.codes import UNIT
from octavo.weights.forms import Weight
from octavo.weights.rows import row_slices


def embedding_and_head(
    builder: LayerBuilder, embedding: str, head: str, rows: int, width: int, scale: float, *, tied: bool
) -> tuple[Layer | None, Layer | None]:
    """Only the first stage has the one, and only the last the other.

    A tied pair uses one matrix, under either name. As in Transformers, two that differ are not tied.
    """
    ops, parallel_rank, modules = builder.ops, builder.parallel_rank, [embedding, head]
    if tied:
        modules = list(filter(builder.has, modules)) or [embedding]
    if parallel_rank.stage_count > 1:
        for module in modules:
            builder.ignore(f"{module}.")
        modules = modules[:1] * parallel_rank.is_first_stage + modules[-1:] * parallel_rank.is_last_stage
    weights = [builder.checkpoint.matrix(module, rows, width, rows=_own_rows(builder, rows)) for module in modules]
    if tied and weights and are_equal(weights[0], weights[-1]):
        del weights[1:]
    matrices = []
    while weights:
        matrices.append(ops.matrix(builder.conversion.convert(weights.pop(0), is_vocabulary=True)))

    look_up = _look_up(builder, matrices[0], rows, scale) if parallel_rank.is_first_stage else None
    if not parallel_rank.is_last_stage:
        return look_up, None
    logits = ops.linear([Projection(matrices[-1])])
    if builder.group is None:
        return look_up, logits
    join = ops.join_columns(builder.group, list(map(length, cut(rows, parallel_rank.tensor_size, UNIT))))
    return look_up, lambda x: join(logits(x))


def token_embedding(builder: LayerBuilder, module: str, rows: int, width: int, scale: float) -> Layer:
    weight = builder.checkpoint.matrix(module, rows, width, rows=_own_rows(builder, rows))
    return _look_up(builder, builder.ops.matrix(builder.conversion.convert(weight, is_vocabulary=True)), rows, scale)


def are_equal(first: Weight, second: Weight) -> bool:
    pieces = row_slices(*first.shape)
    return first is second or all(torch.equal(first.dequantize(rows), second.dequantize(rows)) for rows in pieces)


def _own_rows(builder: LayerBuilder, rows: int) -> slice:
    return cut(rows, builder.parallel_rank.tensor_size, UNIT)[builder.parallel_rank.tensor_rank]


def _look_up(builder: LayerBuilder, matrix: Matrix, rows: int, scale: float) -> Layer:
    first_row = _own_rows(builder, rows).start if builder.group else None
    return builder.summed(builder.ops.embedding(matrix, scale, first_row))
