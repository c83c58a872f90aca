"""Binds weights to the native ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.config.placement import default_thread_count, place_threads
from octavo.ops.collectives import TensorGroup
from octavo.ops.cpu import _native
from octavo.ops.cpu.adapters import NativeAdapterRows, NativeUpdates
from octavo.ops.cpu.attention import NativeAttention, kv_cache, packed_attention
from octavo.ops.cpu.layer import NativeLayer, float_array, float_list, native_norm
from octavo.ops.cpu.packing import pack
from octavo.ops.cpu.tape import record
from octavo.ops.interface import (
    Activation,
    AdapterRows,
    AttentionSpec,
    Batch,
    CacheSpec,
    ClampedSwiglu,
    ConvolutionSpec,
    DeltaRuleSpec,
    Expert,
    Integers,
    Layer,
    Norm,
    Ops,
    PagedAttention,
    Projection,
    RoutedExperts,
    Router,
    RouterSpec,
    RowLogprobs,
    StateLayer,
    Value,
)
from octavo.ops.sample_request import SampleRequest
from octavo.weights.forms import Weight


class NativeStateLayer(StateLayer):
    def __init__(self, layer: NativeLayer, slots: _native.StateSlots) -> None:
        self._layer = layer
        self._slots = slots

    def allocate(self, slot_count: int) -> None:
        self._slots.allocate(slot_count)

    def memory(self) -> NDArray[np.uint8]:
        return self._slots.memory()

    def set_draft_count(self, slot: int, count: int) -> None:
        self._slots.set_draft_count(slot, count)

    def __call__(self, *tables: Value, batch: Batch) -> Value:
        return self._layer(*tables, batch.query_starts, batch.state_uses)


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
    def __init__(self, instruction_set: str, thread_count: int | None, *, eager: bool = False) -> None:
        thread_count = default_thread_count() if thread_count is None else thread_count
        places = place_threads(thread_count)
        self.context = _native.Context(instruction_set, thread_count, [_native.Place(*place) for place in places])
        self.instruction_set = instruction_set
        node_count = len({place.node for place in places})
        nodes = f" on {node_count} NUMA nodes" * (node_count > 1)
        self._description = f"cpu ({instruction_set}, {thread_count} thread{'s' * (thread_count > 1)}{nodes})"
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

    def adapter_rows(
        self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32, *, in_graphs: bool = True
    ) -> AdapterRows:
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
        options = _native.RouterOptions(
            spec.expert_count,
            spec.top_count,
            spec.normalizes,
            spec.scoring == "sigmoid",
            spec.epsilon,
            spec.group_count,
            spec.top_group_count,
        )
        return self._layer(_native.router(options, float_list(bias), float_list(scales)))

    def experts(self, experts: Sequence[Expert], activation: Activation | ClampedSwiglu) -> RoutedExperts:
        parts = [(_projection(gate), _projection(up), _projection(down)) for gate, up, down in experts]
        if isinstance(activation, ClampedSwiglu):
            return self._layer(
                _native.clamped_experts(parts, _native.ClampedSwiglu(activation.alpha, activation.limit))
            )
        return self._layer(_native.experts(parts, _native.Activation[activation]))

    def norm(self, norm: Norm) -> Layer:
        return self._layer(_native.norm(native_norm(norm), False))

    def add_norm(self, norm: Norm) -> Callable[[Value, Value], tuple[Value, Value]]:
        return self._layer(_native.norm(native_norm(norm), True))

    def add(self, left: Value, right: Value) -> Value:
        return self._add(left, right)

    def multiply(self, activation: Activation = "identity") -> Callable[[Value, Value], Value]:
        return self._layer(_native.multiply(_native.Activation[activation]))

    def scale(self, factor: float) -> Layer:
        return self._layer(_native.scale(factor))

    def clamp(self, low: float, high: float) -> Layer:
        return self._layer(_native.clamp(low, high))

    def select_columns(self, start: int, end: int) -> Layer:
        return self._layer(_native.select_columns(start, end))

    def select_positions(self, axis_count: int) -> Callable[[Value, Value], Value]:
        return self._layer(_native.select_positions(axis_count))

    def position_scales(self, strength: float, period: int) -> Layer:
        return self._layer(_native.position_scales(strength, period))

    def soft_cap(self, limit: float) -> Layer:
        return self._layer(_native.soft_cap(limit))

    def rotary_angles(self, frequencies: torch.Tensor, scale: float, axes: Sequence[int] | None = None) -> Layer:
        axes = axes or [0] * len(frequencies)
        return self._layer(_native.rotary_angles(frequencies.tolist(), axes, max(axes, default=0) + 1, scale))

    def paged_attention(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = (), sinks: torch.Tensor | None = None
    ) -> PagedAttention:
        return NativeAttention(self.context, spec, cache, head_norms, sinks)

    def rotate_queries(self, spec: AttentionSpec, norm: Norm | None = None) -> Callable[[Value, Value], Value]:
        head_norm = None if norm is None else native_norm(norm)
        return self._layer(_native.rotate_queries(spec.query_heads, spec.head_size, head_norm))

    def packed_attention(
        self, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
    ) -> Callable[[Value, Value, Value], Value]:
        fresh = kv_cache(spec, CacheSpec(torch.float32, 16))
        pages = self._working_pages.setdefault((spec.kv_heads, spec.head_size), fresh)
        return self._layer(packed_attention(pages, spec, head_norms))

    def convolution(
        self, spec: ConvolutionSpec, weight: torch.Tensor, bias: torch.Tensor | None, max_drafts: int
    ) -> StateLayer:
        slots, activation = (
            _native.StateSlots(spec.state_bytes(max_drafts), max_drafts),
            _native.Activation[spec.activation],
        )
        op = _native.convolution(slots, spec.channels, spec.width, float_list(weight), float_list(bias), activation)
        return NativeStateLayer(self._layer(op), slots)

    def delta_rule(
        self, spec: DeltaRuleSpec, decay_rates: torch.Tensor, step_bias: torch.Tensor, max_drafts: int
    ) -> StateLayer:
        slots = _native.StateSlots(spec.state_bytes(max_drafts), max_drafts)
        shape = _native.DeltaRuleShape(
            spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.cycles_key_heads
        )
        op = _native.delta_rule(slots, shape, float_list(decay_rates), float_list(step_bias))
        return NativeStateLayer(self._layer(op), slots)

    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        return kv_cache(spec, cache).block_bytes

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
        buffer.write_floats(float_array(table))
        return buffer

    def to_tensor(self, table: _native.Buffer) -> torch.Tensor:
        return _tensor(table)

    def from_indices(self, integers: Integers) -> _native.Buffer:
        buffer = _native.Buffer()
        buffer.write_integers(integers)
        return buffer

    def to_indices(self, integers: _native.Buffer) -> torch.Tensor:
        return torch.tensor(integers.read_integers(), dtype=torch.int64)

    def sample(self, logits: _native.Buffer, sample_requests: Sequence[SampleRequest]) -> list[int]:
        return _native.sample(self.context, logits, sample_requests)

    def logprobs(self, logits: _native.Buffer, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        return _native.logprobs(self.context, logits, queries)

    def _layer(self, op: _native.Op) -> NativeLayer:
        return NativeLayer(self.context, op)


def _tensor(table: _native.Buffer) -> torch.Tensor:
    values = np.empty((table.rows, table.width), np.float32)
    table.read_floats(values)
    return torch.from_numpy(values)


def _calling(function: Callable[[torch.Tensor], torch.Tensor]) -> _native.Op:
    return _native.callback(lambda table, result: result.write_floats(float_array(function(_tensor(table)))))


def _projection(projection: Projection) -> _native.Projection:
    bias, updates = None if projection.bias is None else float_array(projection.bias), projection.updates
    assert updates is None or isinstance(updates, NativeUpdates)
    return _native.Projection(projection.matrix, bias, None if updates is None else updates.native)
