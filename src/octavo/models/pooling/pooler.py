"""Makes one vector, or one score, from each text's hidden states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.checkpoints.checkpoint import Checkpoint
from octavo.config.pooling import PoolingMode, TextSettings
from octavo.models.builder import LayerBuilder
from octavo.ops.interface import Activation, Integers, Norm, Ops, Projection, Value
from octavo.weights.forms import Weight

# [texts, width]. They are few, and NumPy wakes no threads that would take cores from the kernels.
Vectors: TypeAlias = NDArray[np.float32]
Transform: TypeAlias = Callable[[Vectors], Vectors]


@dataclass(frozen=True)
class Dense:
    # Gives the weight and the bias. They may lie in a file of their own.
    read: Callable[[Checkpoint], tuple[Weight, torch.Tensor | None]]
    activation: Activation = "identity"
    # Of the norm that follows, if one does.
    read_norm: Callable[[LayerBuilder], Norm] | None = None

    def build(self, builder: LayerBuilder) -> Transform:
        """Never quantised while loading: it is small, and nothing after it evens out an error."""
        ops, (weight, bias) = builder.ops, self.read(builder.checkpoint)
        project = ops.linear([Projection(ops.matrix(weight), bias)], self.activation)
        norm = None if self.read_norm is None else ops.norm(self.read_norm(builder))
        layer = ops.program(project if norm is None else lambda x: norm(project(x)), 1)
        return lambda vectors: ops.to_tensor(layer(ops.from_tensor(torch.from_numpy(vectors)))).cpu().numpy()


@dataclass(frozen=True)
class PoolerSpec:
    # Their results lie side by side.
    modes: tuple[PoolingMode, ...]
    steps: tuple[Dense | Transform, ...]
    is_cross_encoder: bool = False
    # The length that the model was tuned for, if its files give one.
    length: int | None = None
    # Tensors that start with one of these belong to a head that is not used.
    ignored: tuple[str, ...] = ()
    texts: TextSettings = field(default_factory=TextSettings)

    @property
    def reads_one_row(self) -> bool:
        return self.modes in (("cls",), ("lasttoken",))


class Pooler:
    def __init__(self, builder: LayerBuilder, spec: PoolerSpec) -> None:
        for prefix in spec.ignored:
            builder.ignore(prefix)
        self._ops: Ops = builder.ops
        self._spec = spec
        self._steps = [step.build(builder) if isinstance(step, Dense) else step for step in spec.steps]

    def __call__(self, hidden: Value, starts: Integers, firsts: Integers) -> Vectors:
        """`hidden` has the one row of each text, or else all their rows.

        Then `starts` marks off the texts, and the pooled rows of each begin at its entry in `firsts`.
        """
        table = self._ops.to_tensor(hidden)
        if self._spec.reads_one_row:
            vectors = table[: len(firsts)].cpu().numpy()
        else:
            offsets, begins = (torch.from_numpy(rows.astype(np.int64)).to(table.device) for rows in (starts, firsts))
            vectors = np.hstack([_reduce(mode, table, offsets, begins).cpu().numpy() for mode in self._spec.modes])
        # The caller looks for results that are not finite.
        with np.errstate(all="ignore"):
            for step in self._steps:
                vectors = step(vectors)
        return vectors


def normalize(vectors: Vectors) -> Vectors:
    unit: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return unit


def sigmoid(vectors: Vectors) -> Vectors:
    result: Vectors = np.exp(-np.logaddexp(np.float32(0), -vectors))
    return result


# By the name of PyTorch's class.
ACTIVATIONS: dict[str, Transform] = {
    "Identity": lambda vectors: vectors,
    "ReLU": lambda vectors: np.maximum(vectors, np.float32(0)),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


def _reduce(mode: PoolingMode, table: torch.Tensor, offsets: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
    starts, ends = offsets[:-1], offsets[1:]
    if mode in ("cls", "lasttoken"):
        return table[firsts if mode == "cls" else ends - 1]
    # Every other segment is a prompt that is left out, and may be empty.
    segments = torch.cat([torch.stack([starts, firsts], 1).flatten(), offsets[-1:]])
    if mode == "max":
        return torch.segment_reduce(table, "max", offsets=segments)[1::2]
    divisors = (ends - firsts).float()
    if mode == "weightedmean":
        positions = torch.arange(1, len(table) + 1, device=table.device) - starts.repeat_interleave(offsets.diff())
        table, divisors = table * positions[:, None], divisors * (positions[firsts] + positions[ends - 1]) / 2
    elif mode == "mean_sqrt_len_tokens":
        divisors = divisors.sqrt()
    return torch.segment_reduce(table, "sum", offsets=segments)[1::2] / divisors[:, None]
