"""Binds weights to the native ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.ops.collectives import TensorGroup
from octavo.ops.cpu import _native
from octavo.ops.cpu.adapters import NativeAdapterRows, NativeUpdates
from octavo.ops.cpu.packing import dtype_name, pack
from octavo.ops.cpu.tape import Symbol, record
from octavo.ops.interface import (
    Activation,
    AdapterRows,
    AttentionSpec,
    Batch,
    CacheSpec,
    Expert,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RoutedExperts,
    Router,
    RouterSpec,
    RowLogprobs,
    Value,
)
from octavo.ops.sample_request import SampleRequest
from octavo.weights.forms import Weight


class NativeLayer:
    """Runs its op at once on buffers, and records it on symbols."""

    def __init__(self, context: _native.Context, op: _native.Op) -> None:
        self._context = context
        self._op = op

    def __call__(self, *inputs: Value) -> Value:
        outputs: Sequence[Value]
        if isinstance(inputs[0], Symbol):
            outputs = inputs[0].recording.append(self._op, inputs)
        else:
            outputs = self._op.run(self._context, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class NativeAttention(PagedAttention):
    def __init__(
        self, context: _native.Context, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm]
    ) -> None:
        self._cache = _kv_cache(spec, cache)
        norms = [_norm(norm) for norm in head_norms]
        self._rope_and_cache = NativeLayer(context, _native.rope_and_cache(self._cache, spec.query_heads, norms))
        self._attend = NativeLayer(context, _native.paged_attention(self._cache, _options(spec, is_causal=True)))

    def allocate(self, block_count: int) -> None:
        self._cache.allocate(block_count)

    def share_memory(self, owner: PagedAttention) -> None:
        assert isinstance(owner, NativeAttention)
        self._cache.share_memory(owner._cache)

    def write(self, qkv: Value, angles: Value, batch: Batch) -> Value:
        return self._rope_and_cache(qkv, angles, batch.slots)

    def attend(self, queries: Value, batch: Batch) -> Value:
        return self._attend(queries, batch.query_starts, batch.sequence_lengths, batch.block_starts, batch.block_ids)


class NativeProgram:
    def __init__(self, context: _native.Context, forward: Callable[..., Value], input_count: int, eager: bool) -> None:
        self._context = context
        # A tape needs it no more, and it is often a method of what holds this program, which would be a cycle.
        self._forward = forward if eager else None
        self._integer_inputs = [_native.Buffer() for _ in range(input_count)]
        self.tape: _native.Tape | None = None
        if not eager:
            self.tape, self._result = record(forward, input_count)

    def __call__(self, *inputs: Value) -> Value:
        buffers = []
        for value, buffer in zip(inputs, self._integer_inputs, strict=True):
            if isinstance(value, np.ndarray):
                buffer.write_integers(value)
                value = buffer
            buffers.append(value)
        if self._forward is not None:
            return self._forward(*buffers)
        assert self.tape is not None
        self.tape.run(self._context, buffers)
        return self._result


class CpuOps(Ops):
    def __init__(self, instruction_set: str, thread_count: int, *, eager: bool = False) -> None:
        self.context = _native.Context(instruction_set, thread_count)
        self._description = f"cpu ({instruction_set}, {thread_count} thread{'s' * (thread_count > 1)})"
        self._eager = eager
        self._select_rows = self._layer(_native.select_rows())
        self._replace_rows = self._layer(_native.replace_rows())
        self._add = self._layer(_native.add())
        # Layers of one shape share the pages in which packed attention works.
        self._working_pages: dict[tuple[int, int], _native.KvCache] = {}
        self._programs: WeakSet[NativeProgram] = WeakSet()

    @property
    def description(self) -> str:
        return self._description

    @property
    def progress(self) -> int:
        return self.context.progress

    def release_scratch(self) -> None:
        self.context.release_scratch()
        for pages in self._working_pages.values():
            pages.release()
        for program in self._programs:
            if program.tape is not None:
                program.tape.release_scratch()

    def seconds_by_op(self) -> dict[str, float]:
        return self.context.seconds_by_op()

    def matrix(self, weight: Weight) -> _native.Matrix:
        return pack(self.context, weight)

    def adapter_rows(self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32) -> AdapterRows:
        # Reading the updates is most of their cost in a decoding step.
        return NativeAdapterRows(self.context, slot_count, is_float16=dtype.itemsize == 2)

    def embedding(self, matrix: _native.Matrix, scale: float = 1.0, first_row: int | None = None) -> Layer:
        return self._layer(_native.embedding(matrix, scale, first_row))

    def linear(self, projections: Sequence[Projection], activation: Activation = "identity") -> Layer:
        parts = [_projection(projection) for projection in projections]
        return self._layer(_native.linear(parts, _native.Activation[activation]))

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Layer:
        return self._layer(_native.gated_linear(_projection(gate), _projection(up), _native.Activation[activation]))

    def router(self, spec: RouterSpec, bias: torch.Tensor | None = None, scales: torch.Tensor | None = None) -> Router:
        return self._layer(_native.router(spec.expert_count, spec.top_count, spec.normalizes))

    def experts(self, experts: Sequence[Expert], activation: Activation) -> RoutedExperts:
        parts = [(_projection(gate), _projection(up), _projection(down)) for gate, up, down in experts]
        return self._layer(_native.experts(parts, _native.Activation[activation]))

    def norm(self, norm: Norm) -> Layer:
        return self._layer(_native.norm(_norm(norm), False))

    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self._layer(_native.norm(_norm(norm), True))

    def add(self, left: Value, right: Value) -> Value:
        return self._add(left, right)

    def soft_cap(self, limit: float) -> Layer:
        return self._layer(_native.soft_cap(limit))

    def rotary_angles(self, frequencies: torch.Tensor, scale: float, axes: Sequence[int] | None = None) -> Layer:
        axes = axes or [0] * len(frequencies)
        return self._layer(_native.rotary_angles(frequencies.tolist(), axes, max(axes, default=0) + 1, scale))

    def paged_attention(self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = ()) -> PagedAttention:
        return NativeAttention(self.context, spec, cache, head_norms)

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None = None) -> Callable[[Value, Value], Value]:
        native_norm = None if norm is None else _norm(norm)
        return self._layer(_native.rotate_queries(spec.query_heads, spec.head_size, native_norm))

    def packed_attention(self, spec: AttentionSpec) -> Callable[[Value, Value, Value], Value]:
        fresh = _kv_cache(spec, CacheSpec(torch.float32, 16))
        pages = self._working_pages.setdefault((spec.kv_heads, spec.head_size), fresh)
        return self._layer(_native.packed_attention(pages, _options(spec, is_causal=False)))

    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        return _kv_cache(spec, cache).block_bytes

    def select_rows(self, table: Value, rows: Value) -> Value:
        return self._select_rows(table, rows)

    def replace_rows(self, table: Value, rows: Value, values: Value) -> Value:
        return self._replace_rows(table, rows, values)

    def join_rows(self, count: int) -> Layer:
        return self._layer(_native.join_rows(count))

    def sum_over(self, group: TensorGroup) -> Layer:
        if group.shared_memory is None:
            return self._layer(_calling(group.sum))
        return self._layer(_native.sum_over(_native.Exchange(group.shared_memory, group.rank, group.size)))

    def join_columns(self, group: TensorGroup, widths: Sequence[int]) -> Layer:
        if group.shared_memory is None:
            return self._layer(_calling(lambda x: group.join_columns(x, widths)))
        return self._layer(_native.join_columns(_native.Exchange(group.shared_memory, group.rank, group.size), widths))

    def program(self, forward: Callable[..., Value], input_count: int) -> NativeProgram:
        program = NativeProgram(self.context, forward, input_count, self._eager)
        self._programs.add(program)
        return program

    def from_tensor(self, table: torch.Tensor) -> _native.Buffer:
        buffer = _native.Buffer()
        buffer.write_floats(_floats(table))
        return buffer

    def to_tensor(self, table: _native.Buffer) -> torch.Tensor:
        return _tensor(table)

    def to_indices(self, integers: _native.Buffer) -> torch.Tensor:
        return torch.tensor(integers.read_integers(), dtype=torch.int64)

    def sample(self, logits: _native.Buffer, sample_requests: Sequence[SampleRequest]) -> list[int]:
        return _native.sample(self.context, logits, sample_requests)

    def logprobs(self, logits: _native.Buffer, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        return _native.logprobs(self.context, logits, queries)

    def _layer(self, op: _native.Op) -> NativeLayer:
        return NativeLayer(self.context, op)


def _floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().contiguous().numpy()


def _tensor(table: _native.Buffer) -> torch.Tensor:
    values = np.empty((table.rows, table.width), np.float32)
    table.read_floats(values)
    return torch.from_numpy(values)


def _calling(function: Callable[[torch.Tensor], torch.Tensor]) -> _native.Op:
    return _native.callback(lambda table, result: result.write_floats(_floats(function(_tensor(table)))))


def _projection(projection: Projection) -> _native.Projection:
    bias, updates = None if projection.bias is None else _floats(projection.bias), projection.updates
    assert updates is None or isinstance(updates, NativeUpdates)
    return _native.Projection(projection.matrix, bias, None if updates is None else updates.native)


def _norm(norm: Norm) -> _native.Norm:
    return _native.Norm(
        _floats(norm.weight), None if norm.bias is None else _floats(norm.bias), norm.epsilon, norm.centers
    )


def _options(spec: AttentionSpec, *, is_causal: bool) -> _native.AttentionOptions:
    return _native.AttentionOptions(spec.query_heads, spec.scale, spec.window or 0, spec.soft_cap or 0, is_causal)


def _kv_cache(spec: AttentionSpec, cache: CacheSpec) -> _native.KvCache:
    cache_type = _native.CacheType[dtype_name(cache.dtype)]
    return _native.KvCache(
        cache_type, spec.kv_heads, spec.head_size, cache.block_size, cache.key_scale, cache.value_scale, cache.group
    )
