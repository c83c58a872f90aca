"""The matrices that have a row for each token of the vocabulary. A rank has a shard of their rows."""

from __future__ import annotations

import torch

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.lora.adapter import EMBEDDING, HEAD
from octavo.models.builder import LayerBuilder
from octavo.models.names import Names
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
        modules = _stored_of_pair(builder.checkpoint, embedding, head)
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
    if builder.adapters is not None and parallel_rank.is_first_stage:
        builder.adapters.add_embedding(width, scale)
    if not parallel_rank.is_last_stage:
        return look_up, None
    updates = None if builder.adapters is None else builder.adapters.add_head((rows, width), _own_rows(builder, rows))
    logits = ops.linear([Projection(matrices[-1], updates=updates)])
    if builder.group is None:
        return look_up, logits
    join = ops.join_columns(builder.group, list(map(length, cut(rows, parallel_rank.tensor_size, UNIT))))
    return look_up, lambda x: join(logits(x))


def stored_vocabulary(checkpoint: Checkpoint, names: Names, *, tied: bool) -> dict[str, str]:
    """The module that holds each of the two matrices, by an adapter's key for it."""
    prefix, head = names.locate(checkpoint.has_matrix)
    modules = [prefix + names.embedding, head]
    if tied:
        modules = _stored_of_pair(checkpoint, *modules)
    return {EMBEDDING: modules[0], HEAD: modules[-1]}


def token_embedding(builder: LayerBuilder, module: str, rows: int, width: int, scale: float) -> Layer:
    weight = builder.checkpoint.matrix(module, rows, width, rows=_own_rows(builder, rows))
    return _look_up(builder, builder.ops.matrix(builder.conversion.convert(weight, is_vocabulary=True)), rows, scale)


def are_equal(first: Weight, second: Weight) -> bool:
    pieces = row_slices(*first.shape)
    return first is second or all(torch.equal(first.dequantize(rows), second.dequantize(rows)) for rows in pieces)


def _stored_of_pair(checkpoint: Checkpoint, embedding: str, head: str) -> list[str]:
    return list(filter(checkpoint.has_matrix, (embedding, head))) or [embedding]


def _own_rows(builder: LayerBuilder, rows: int) -> slice:
    return cut(rows, builder.parallel_rank.tensor_size, UNIT)[builder.parallel_rank.tensor_rank]


def _look_up(builder: LayerBuilder, matrix: Matrix, rows: int, scale: float) -> Layer:
    first_row = _own_rows(builder, rows).start if builder.group else None
    return builder.summed(builder.ops.embedding(matrix, scale, first_row))
