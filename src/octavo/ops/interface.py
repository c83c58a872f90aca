"""The operations that models are written against.

A back end binds weights into layers when the model loads. The forward pass then calls those layers on
values, which are opaque: a model may pass them on, and do nothing else with them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.lora.adapter import LowRank
from octavo.ops.batch import Batch, StateUse, Value
from octavo.ops.collectives import TensorGroup
from octavo.ops.sample_request import SampleRequest
from octavo.ops.specs import (
    Activation,
    AttentionSpec,
    CacheSpec,
    ClampedSwiglu,
    ConvolutionSpec,
    DeltaRuleSpec,
    Norm,
    RouterSpec,
    StateSpec,
    StepLimits,
)
from octavo.weights.forms import Weight

__all__ = [
    "Activation",
    "AdapterRows",
    "AttentionSpec",
    "Batch",
    "CacheSpec",
    "ClampedSwiglu",
    "ConvolutionSpec",
    "DeltaRuleSpec",
    "Expert",
    "Integers",
    "Layer",
    "Matrix",
    "Norm",
    "Ops",
    "PagedAttention",
    "Projection",
    "RoutedExperts",
    "Router",
    "RouterSpec",
    "RowLogprobs",
    "StateLayer",
    "StateSpec",
    "StateUse",
    "StepLimits",
    "Updates",
    "Value",
]

# A weight in the back end's own form. Several layers may share one.
Matrix: TypeAlias = Any
Integers: TypeAlias = NDArray[np.int32]
Layer: TypeAlias = Callable[[Value], Value]
Router: TypeAlias = Callable[[Value], tuple[Value, Value]]
RoutedExperts: TypeAlias = Callable[[Value, Value, Value], Value]
# The logprob and the rank of one token, then the likeliest tokens and their logprobs.
RowLogprobs: TypeAlias = tuple[float, int, list[int], list[float]]


class Updates(ABC):
    """What each slot's adapter adds to one matrix."""

    @abstractmethod
    def load(self, slot: int, update: LowRank | None) -> None:
        """Copy an update into a slot. None for an adapter that leaves this matrix alone."""


class AdapterRows(ABC):
    """Which adapter each row of a step takes. Layers read it as they run, so no program is prepared again."""

    def renew(self, slot: int) -> None:  # noqa: B027 (most back ends have nothing to do)
        """Comes before another adapter is loaded into the slot."""

    @abstractmethod
    def assign(self, slots: Integers | None) -> None:
        """A slot or -1 for each row. None if no row has an adapter."""

    @abstractmethod
    def updates(self, outputs: int, inputs: int) -> Updates:
        """Empty slots for a matrix of that shape, whose input has these rows."""


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: torch.Tensor | None = None
    # Added before any activation. Experts take none.
    updates: Updates | None = None
    # Whether the result goes on into the residual stream, and may be as large as that.
    feeds_residual: bool = False


# Gate, up and down.
Expert: TypeAlias = tuple[Projection, Projection, Projection]


class PagedAttention(ABC):
    """Causal attention over one layer's paged cache."""

    @abstractmethod
    def allocate(self, block_count: int) -> None:
        """Make an empty cache."""

    @abstractmethod
    def share_memory(self, owner: PagedAttention) -> None:
        """Use the blocks that `owner` has allocated. It is a layer of the same shape in another cache group."""

    def memory(self) -> NDArray[np.uint8]:
        """[blocks, bytes], with no copy. Only the cpu back end has it."""
        raise NotImplementedError

    @abstractmethod
    def write(self, qkv: Value, angles: Value, batch: Batch) -> Value:
        """Rotate the queries and keys, write the batch's keys and values to the cache, and return the queries.

        `qkv` is [tokens, (query heads + 2 * KV heads) * head size].
        """

    @abstractmethod
    def attend(self, queries: Value, batch: Batch) -> Value:
        """Attend over the cache, which must already hold the batch. Gives [tokens, query heads * head size].

        The queries come from `write`, or from `Ops.rotate_queries` in a later layer that reads this cache.
        """

    @abstractmethod
    def attend_output_rows(self, queries: Value, batch: Batch) -> Value:
        """Like `attend`, for the queries of `batch.output_rows` alone, in that order."""

    def __call__(self, qkv: Value, angles: Value, batch: Batch) -> Value:
        return self.attend(self.write(qkv, angles, batch), batch)


class StateLayer(ABC):
    """A layer that keeps a float32 state of a fixed size for each sequence. It follows `Batch.state_uses`."""

    @abstractmethod
    def allocate(self, slot_count: int) -> None:
        """Make slots with any content. On a CPU, one takes memory only once it is written."""

    def memory(self) -> NDArray[np.uint8]:
        """[slots, bytes], with no copy. Only the cpu back end has it."""
        raise NotImplementedError

    def set_draft_count(self, slot: int, count: int) -> None:
        """For a slot that was written through `memory`: how many draft tokens lie beside its state."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, *tables: Value, batch: Batch) -> Value: ...


class Ops(ABC):
    # Where `to_tensor` puts its results.
    device = torch.device("cpu")

    @property
    @abstractmethod
    def description(self) -> str:
        """The back end and what it runs on, for the log."""

    @property
    @abstractmethod
    def progress(self) -> int:
        """A count that rises as ops run, also within a long one. Any thread may read it."""

    def release_scratch(self) -> None:  # noqa: B027 (PyTorch frees a tensor by itself)
        """Give back the working memory that is kept between steps, and with it the results of programs."""

    def activate(self) -> AbstractContextManager[object]:
        """A thread must be inside this while it uses the back end."""
        return nullcontext()

    def gpu_memory(self) -> tuple[int, int] | None:
        """The free and the total bytes of the GPU. None where tensors are in the machine's own memory."""
        return None

    def seconds_by_op(self) -> dict[str, float]:
        """So far, where the back end keeps count."""
        return {}

    @abstractmethod
    def matrix(self, weight: Weight) -> Matrix:
        """Take a weight over. It stays packed, and no longer depends on the checkpoint's files."""

    @abstractmethod
    def adapter_rows(
        self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32, *, in_graphs: bool = True
    ) -> AdapterRows:
        """`dtype` is the model's. If it has 16 bits, updates may be kept in 16 bits too.

        Without `in_graphs`, no step program may read them. A slot then costs no time or memory until it is loaded.
        """

    @abstractmethod
    def embedding(self, matrix: Matrix, scale: float = 1.0, first_row: int | None = None) -> Layer:
        """token ids -> their rows

        With `first_row`, the matrix is the slice of a table that starts there, and ids outside it give zeros.
        """

    @abstractmethod
    def linear(self, projections: Sequence[Projection], activation: Activation = "identity") -> Layer:
        """x -> the activation of each projection of x, side by side"""

    @abstractmethod
    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Layer:
        """x -> activation(gate(x)) * up(x)"""

    @abstractmethod
    def router(self, spec: RouterSpec, bias: torch.Tensor | None = None, scales: torch.Tensor | None = None) -> Router:
        """router logits -> the indices of each token's best experts, and their weights. Both are [tokens, top_count].

        Each expert's `bias` is added to its score for the choice alone. Its `scales` entry multiplies its final weight.
        """

    @abstractmethod
    def experts(self, experts: Sequence[Expert], activation: Activation | ClampedSwiglu) -> RoutedExperts:
        """x, indices, weights -> the weighted sum of each token's experts

        A token names an expert at most once. The weights may be any numbers, and the projections may have biases.
        """

    @abstractmethod
    def norm(self, norm: Norm) -> Layer:
        """A row may be several times as wide as the weight. Each run of that width is then normalised by itself."""

    @abstractmethod
    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        """x, residual -> norm(x + residual), x + residual"""

    @abstractmethod
    def add(self, left: Value, right: Value) -> Value: ...

    @abstractmethod
    def multiply(self, activation: Activation = "identity") -> Callable[[Value, Value], Value]:
        """gates, x -> activation(gates) * x

        With fewer gates than columns, each gate serves an equal run of them. x may be the queries of attention.
        """

    @abstractmethod
    def scale(self, factor: float) -> Layer:
        """x -> factor * x"""

    @abstractmethod
    def clamp(self, low: float, high: float) -> Layer: ...

    @abstractmethod
    def select_columns(self, start: int, end: int) -> Layer: ...

    @abstractmethod
    def select_positions(self, axis_count: int) -> Callable[[Value, Value], Value]:
        """positions, rows -> the positions of those rows. A token has `axis_count` of them."""

    @abstractmethod
    def position_scales(self, strength: float, period: int) -> Layer:
        """positions -> one column of 1 + strength * log(1 + position // period)"""

    @abstractmethod
    def soft_cap(self, limit: float) -> Layer:
        """x -> limit * tanh(x / limit)"""

    @abstractmethod
    def rotary_angles(self, frequencies: torch.Tensor, scale: float, axes: Sequence[int] | None = None) -> Layer:
        """positions -> the cosines, then the sines, of position * frequency, times `scale`

        With `axes`, a token has a position on each axis, one after another, and each frequency reads its own.
        With no frequencies, attention rotates nothing.
        """

    @abstractmethod
    def paged_attention(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = (), sinks: torch.Tensor | None = None
    ) -> PagedAttention:
        """`head_norms` is empty, or has the norm of each query head, of each key head, and perhaps of each value head.

        They apply before the rotation. `sinks` is [query heads], and is given if the spec has them.
        """

    @abstractmethod
    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None = None) -> Callable[[Value, Value], Value]:
        """queries, angles -> the queries as `PagedAttention.write` gives them, for a layer that writes no cache"""

    @abstractmethod
    def packed_attention(
        self, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
    ) -> Callable[[Value, Value, Value], Value]:
        """qkv, angles, starts -> attention with no cache, in which a row sees all of its own segment

        Segment i is the rows from starts[i] to starts[i + 1].
        """

    @abstractmethod
    def convolution(
        self, spec: ConvolutionSpec, weight: torch.Tensor, bias: torch.Tensor | None, max_drafts: int
    ) -> StateLayer:
        """x -> the activation of its convolution. `weight` is [channels, width], with the token's own factor last."""

    @abstractmethod
    def delta_rule(
        self, spec: DeltaRuleSpec, decay_rates: torch.Tensor, step_bias: torch.Tensor, max_drafts: int
    ) -> StateLayer:
        """qkv, gates -> [tokens, value heads * value size], by the gated delta rule

        `gates` has a column b for each value head, and then a column a for each. For each token and value head, with
        q and k scaled to length 1 and a state S of [key size, value size]:

            S *= exp(-decay_rate * softplus(a + step_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = q @ S / sqrt(key size)
        """

    @abstractmethod
    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        """The memory that one block of that layer will take."""

    @abstractmethod
    def select_rows(self, table: Value, rows: Value) -> Value: ...

    @abstractmethod
    def replace_rows(self, table: Value, rows: Value, values: Value) -> Value: ...

    @abstractmethod
    def join_rows(self, count: int) -> Layer:
        """[rows * count, width] -> [rows, count * width]"""

    @abstractmethod
    def sum_over(self, group: TensorGroup) -> Layer:
        """x -> the sum of every rank's x. Nothing may read x afterwards."""

    @abstractmethod
    def join_columns(self, group: TensorGroup, widths: Sequence[int]) -> Layer:
        """x -> every rank's x, side by side. Rank i's has widths[i] columns."""

    @abstractmethod
    def program(self, forward: Callable[..., Value], input_count: int) -> Callable[..., Value]:
        """Prepare a function over values to be run many times.

        The program takes values or arrays of int32. It returns what `forward` returns, which is one value or a
        tuple of values. They are valid until its next call.
        """

    def step_program(self, forward: Callable[..., Value], extra_count: int, limits: StepLimits) -> Callable[..., Value]:
        """Like `program`, for a function of a `Batch` and further inputs. Results may end in padding rows."""
        size = len(Batch._fields)
        program = self.program(lambda *inputs: forward(Batch(*inputs[:size]), *inputs[size:]), size + extra_count)
        return lambda batch, *extras: program(*batch, *extras)

    def warm_up_sizes(self, limits: StepLimits) -> Sequence[int]:
        """The counts of sequences with which a decoding step should run once, after the cache is made."""
        return ()

    @abstractmethod
    def from_tensor(self, table: torch.Tensor) -> Value: ...

    def from_logits(self, table: torch.Tensor) -> Value:
        """For the sampler alone, with the range of float32."""
        return self.from_tensor(table)

    @abstractmethod
    def to_tensor(self, table: Value) -> torch.Tensor:
        """A copy, in float32."""

    @abstractmethod
    def from_indices(self, integers: Integers) -> Value:
        """For a layer that is called outside a program."""

    @abstractmethod
    def to_indices(self, integers: Value) -> torch.Tensor:
        """A copy, in int64."""

    @abstractmethod
    def sample(self, logits: Value, sample_requests: Sequence[SampleRequest]) -> list[int]:
        """A token for each request, or a negative code from `sample_request.py`. The logits are left as they are."""

    @abstractmethod
    def logprobs(self, logits: Value, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        """For each (row, token, how many of the likeliest). The rank is 0 where logits are not finite."""
