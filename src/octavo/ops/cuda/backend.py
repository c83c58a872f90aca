"""Binds each layer to the first of its chosen kernels that passes a check. The small ops stay PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from octavo.ops.choice import Choice, Kernel
from octavo.ops.collectives import TensorGroup
from octavo.ops.cuda.adapters import GpuAdapterRows, with_updates
from octavo.ops.cuda.attention_binder import AttentionBinder
from octavo.ops.cuda.checks import (
    KernelChecks,
    noise,
    require_close,
    try_router,
    try_state_layer,
)
from octavo.ops.cuda.graph_recording import CudaGraphRecorder, Recorder
from octavo.ops.cuda.graphs import StepProgram, graph_sizes
from octavo.ops.cuda.products import ProductBinder, form_of, fuse
from octavo.ops.cuda.sampler import DeviceSampler
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.upload import upload
from octavo.ops.interface import (
    Activation,
    AdapterRows,
    AttentionSpec,
    CacheSpec,
    ClampedSwiglu,
    ConvolutionSpec,
    DeltaRuleSpec,
    Expert,
    Integers,
    Layer,
    Norm,
    PagedAttention,
    Projection,
    RoutedExperts,
    Router,
    RouterSpec,
    RowLogprobs,
    StateLayer,
    StepLimits,
    Value,
)
from octavo.ops.notes import type_name
from octavo.ops.reference.activations import ACTIVATIONS
from octavo.ops.reference.adapters import ReferenceAdapterRows
from octavo.ops.reference.attention import block_bytes
from octavo.ops.reference.backend import ReferenceOps
from octavo.ops.sample_request import SampleRequest
from octavo.weights.forms import FloatWeight, Weight

_AddNorm: TypeAlias = Callable[[Value, Value], tuple[Value, Value]]

_ROUTER_TRIAL_ROWS = 70
_TRIAL_TOP_COUNT = 2
# For a layer that takes any width.
_TRIAL_WIDTH = 1024
# PyTorch's kernels for these wait for the host, as no graph can.
_KINDS_THAT_WAIT = ("attention", "experts", "convolution", "delta rule")


class CudaOps(ReferenceOps):
    """`dtype` is that of the residual stream and of the norms. Products and attention take the target's."""

    def __init__(self, target: Target, choice: Choice, *, eager: bool) -> None:
        super().__init__(target.device, choice.residual_dtype)
        self._target = target
        self._choice = choice
        self._eager = eager
        self._reference = ReferenceOps(target.device)
        self._checks = KernelChecks()
        self._group: TensorGroup | None = None
        self._attention = AttentionBinder(target, choice, self._checks)
        self._products = ProductBinder(target, choice, self._checks)
        self._samplers: dict[Kernel, DeviceSampler] = {}

    @property
    def description(self) -> str:
        chosen = [f"{kind}: {' and '.join(kernels)}" for kind, kernels in self._checks.chosen.items()]
        graphs = ["CUDA graphs"] if self._recorder is not None else []
        types = type_name(self._target.dtype) + " with a float32 residual stream" * self._target.has_wide_residual
        return f"cuda ({', '.join([str(self.device), types, *chosen, *graphs])})"

    def matrix(self, weight: Weight) -> Weight:
        if isinstance(weight, FloatWeight):
            return FloatWeight(weight.values.to(self.device, self._target.dtype, copy=True).contiguous())
        return super().matrix(weight)

    def adapter_rows(
        self, slot_count: int, max_rank: int, dtype: torch.dtype = torch.float32, *, in_graphs: bool = True
    ) -> AdapterRows:
        return GpuAdapterRows(self._target, slot_count, max_rank) if in_graphs else ReferenceAdapterRows(self.device)

    def linear(self, projections: Sequence[Projection], activation: Activation = "identity") -> Layer:
        bases = [replace(projection, updates=None) for projection in projections]
        parts, activate = [self._products.bind(part) for part in fuse(bases)], ACTIVATIONS[activation]
        joined = parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], dim=1)
        project = self._converting(with_updates(joined, projections), self._target.dtype)
        return lambda x: activate(project(x))

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Layer:
        combine, project = self._gated_activation(activation, gate.matrix.shape[0]), self.linear([gate, up])
        return lambda x: combine(*project(x).chunk(2, dim=1))

    def multiply(self, activation: Activation = "identity") -> Callable[[Value, Value], Value]:
        elementwise, by_runs = self._gated_activation(activation, _TRIAL_WIDTH), super().multiply(activation)

        def multiply(gates: Tensor, x: Tensor) -> Value:
            are_alike = gates.shape == x.shape and gates.dtype == x.dtype == self._target.dtype
            return (elementwise if are_alike else by_runs)(gates, x)

        return multiply

    def clamp(self, low: float, high: float) -> Layer:
        """PyTorch refuses a finite bound that the type cannot hold."""
        largest = torch.finfo(self._target.dtype).max
        return super().clamp(-torch.inf if low < -largest else low, torch.inf if high > largest else high)

    def router(self, spec: RouterSpec, bias: Tensor | None = None, scales: Tensor | None = None) -> Router:
        def make(kernel: Kernel) -> Router:
            if kernel == "torch":
                return self._reference.router(spec, bias, scales)
            from octavo.ops.cuda.triton_router import triton_router

            return triton_router(self._target, spec, bias, scales)

        def trial(kernel: Kernel) -> None:
            try_router(
                make(kernel), make("torch"), _ROUTER_TRIAL_ROWS, spec.expert_count, self.device, self._target.dtype
            )

        shape = (spec, bias is None, scales is None)
        return make(self._checks.first_that_works("router", shape, self._choice.experts, trial))

    def experts(self, experts: Sequence[Expert], activation: Activation | ClampedSwiglu) -> RoutedExperts:
        def trial(kernel: Kernel) -> None:
            from octavo.ops.cuda.triton_experts import TritonExperts

            layer, top_count = TritonExperts(self._target, experts, activation), min(_TRIAL_TOP_COUNT, len(experts))
            counts = layer.trial_tokens(top_count)
            x = self._noise(max(counts), experts[0][0].matrix.shape[1])
            routes = self._reference.router(RouterSpec(len(experts), top_count, True))(
                self._noise(len(x), len(experts))
            )
            expected = self._reference.experts(experts, activation)(x.float(), *routes)
            for count in counts:
                require_close(layer(*(table[:count] for table in (x, *routes))), expected[:count])

        forms = frozenset(tuple(map(form_of, expert)) for expert in experts)
        if self._checks.first_that_works("experts", (forms, activation), self._choice.experts, trial) == "torch":
            return super().experts(experts, activation)
        from octavo.ops.cuda.triton_experts import TritonExperts

        return TritonExperts(self._target, experts, activation)

    def norm(self, norm: Norm) -> Layer:
        make, _ = self._norm_makers(self._norm_kernel(norm))
        return self._converting(make(norm), self.dtype)

    def add_norm(self, norm: Norm) -> _AddNorm:
        _, make = self._norm_makers(self._norm_kernel(norm))
        return self._converting(make(norm), self.dtype)

    def paged_attention(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm] = (), sinks: Tensor | None = None
    ) -> PagedAttention:
        return self._attention.paged(spec, cache, head_norms, sinks)

    def packed_attention(
        self, spec: AttentionSpec, head_norms: Sequence[Norm] = ()
    ) -> Callable[[Value, Value, Value], Value]:
        return self._attention.packed(spec, head_norms)

    def convolution(self, spec: ConvolutionSpec, weight: Tensor, bias: Tensor | None, max_drafts: int) -> StateLayer:
        def make(kernel: Kernel) -> StateLayer:
            if kernel == "torch":
                return self._reference.convolution(spec, weight, bias, max_drafts)
            from octavo.ops.cuda.triton_convolution import TritonConvolution

            return TritonConvolution(self._target, spec, weight, bias, max_drafts)

        return self._state_layer("convolution", (spec, bias is None), make, [spec.channels], max_drafts)

    def delta_rule(self, spec: DeltaRuleSpec, decay_rates: Tensor, step_bias: Tensor, max_drafts: int) -> StateLayer:
        def make(kernel: Kernel) -> StateLayer:
            if kernel == "torch":
                return ReferenceOps.delta_rule(self, spec, decay_rates, step_bias, max_drafts)
            from octavo.ops.cuda.triton_delta_rule import TritonDeltaRule

            return TritonDeltaRule(self._target, spec, decay_rates, step_bias, max_drafts)

        return self._state_layer("delta rule", spec, make, [spec.qkv_width, 2 * spec.value_heads], max_drafts)

    def cache_block_bytes(self, spec: AttentionSpec, cache: CacheSpec) -> int:
        return block_bytes(spec, cache, is_on_gpu=True)

    def sum_over(self, group: TensorGroup) -> Layer:
        self._group = group
        return super().sum_over(group)

    def program(self, forward: Callable[..., Value], input_count: int) -> Callable[..., Value]:
        return lambda *inputs: forward(*(self.from_indices(x) if isinstance(x, np.ndarray) else x for x in inputs))

    def from_indices(self, integers: Integers) -> Tensor:
        return upload(integers, integers.dtype, self.device)

    def step_program(self, forward: Callable[..., Value], extra_count: int, limits: StepLimits) -> Callable[..., Value]:
        return StepProgram(forward, self.device, limits, self._attention.plan, lambda: self._recorder, self._all_agree)

    def warm_up_sizes(self, limits: StepLimits) -> Sequence[int]:
        # The largest first, so that the others fit into its memory. Stages must agree, whether or not they record.
        return (
            () if self._eager or (self._recorder is None and self.device.type != "cuda") else graph_sizes(limits)[::-1]
        )

    def sample(self, logits: Tensor, sample_requests: Sequence[SampleRequest]) -> list[int]:
        return self._sampler(logits.shape[1]).sample(logits, sample_requests)

    def logprobs(self, logits: Tensor, queries: Sequence[tuple[int, int, int]]) -> list[RowLogprobs]:
        return self._sampler(logits.shape[1]).logprobs(logits, queries)

    @cached_property
    def _recorder(self) -> Recorder | None:
        """Asked for once every rank has built its model."""
        waits = any("torch" in self._checks.chosen.get(kind, ()) for kind in _KINDS_THAT_WAIT)
        # Graphs pad their steps, so the ranks of a group must all use them, or none.
        return self._new_recorder() if self._all_agree(not (self._eager or waits)) else None

    def _all_agree(self, own: bool) -> bool:
        if self._group is None:
            return own
        return not self._group.sum(torch.full((1, 1), float(not own), device=self.device))

    def _new_recorder(self) -> Recorder | None:
        return CudaGraphRecorder(self.device) if self.device.type == "cuda" else None

    def _converting(self, layer: Callable[..., Value], dtype: torch.dtype) -> Callable[..., Value]:
        if not self._target.has_wide_residual:
            return layer
        return lambda *tables: layer(*(table.to(dtype) for table in tables))

    def _projector(self, projection: Projection) -> Layer:
        return self._converting(self._products.bind(projection), self._target.dtype)

    def _gated_activation(self, activation: Activation, width: int) -> Callable[[Tensor, Tensor], Tensor]:
        def make(kernel: Kernel) -> Callable[[Tensor, Tensor], Tensor]:
            if kernel == "torch":
                return lambda gates, ups: ACTIVATIONS[activation](gates) * ups
            if kernel == "nvrtc":
                from octavo.ops.cuda.nvrtc_rowwise import nvrtc_gated_activation

                return nvrtc_gated_activation(self._target, activation)
            from octavo.ops.cuda.triton_rowwise import triton_gated_activation

            return triton_gated_activation(self._target, activation)

        def trial(kernel: Kernel) -> None:
            halves = self._noise(3, 2 * width).chunk(2, dim=1)
            require_close(make(kernel)(*halves), make("torch")(*(half.float() for half in halves)))

        return make(self._checks.first_that_works("activation", (activation, width), self._choice.rowwise, trial))

    def _state_layer(
        self, kind: str, shape: Hashable, make: Callable[[Kernel], StateLayer], widths: list[int], max_drafts: int
    ) -> StateLayer:
        # Only the convolution has tiles of tokens.
        prompt_length = 18 if kind == "convolution" else 2

        def trial(kernel: Kernel) -> None:
            try_state_layer(
                make(kernel), make("torch"), widths, prompt_length, max_drafts, self.device, self._target.dtype
            )

        return make(self._checks.first_that_works(kind, (shape, max_drafts), self._choice.experts, trial))

    def _norm_makers(self, kernel: Kernel) -> tuple[Callable[[Norm], Layer], Callable[[Norm], _AddNorm]]:
        target = replace(self._target, dtype=self.dtype)
        if kernel == "torch":
            return super().norm, super().add_norm
        if kernel == "nvrtc":
            from octavo.ops.cuda.nvrtc_rowwise import nvrtc_add_norm, nvrtc_norm

            return partial(nvrtc_norm, target), partial(nvrtc_add_norm, target)
        from octavo.ops.cuda.triton_rowwise import triton_add_norm, triton_norm

        return partial(triton_norm, target), partial(triton_add_norm, target)

    def _norm_kernel(self, norm: Norm) -> Kernel:
        def trial(kernel: Kernel) -> None:
            make_norm, make_add_norm = self._norm_makers(kernel)
            normalize, add_norm = make_norm(norm), make_add_norm(norm)
            x, residual = self._noise(6, len(norm.weight)).to(self.dtype).chunk(2)
            require_close(normalize(x), self._reference.norm(norm)(x.float()))
            expected = self._reference.add_norm(norm)(x.float(), residual.float())
            require_close(torch.cat(add_norm(x, residual)), torch.cat(expected))

        shape = (len(norm.weight), norm.centers, norm.bias is None)
        return self._checks.first_that_works("norms", shape, self._choice.rowwise, trial)

    def _sampler(self, vocabulary_size: int) -> DeviceSampler:
        def trial(kernel: Kernel) -> None:
            logits = self._noise(16, vocabulary_size)
            sample_requests = [
                SampleRequest(row, temperature=0.8, top_k=3, top_p=0.9, uniform=0.5) for row in range(len(logits))
            ]
            tokens = torch.tensor(DeviceSampler(self._target, uses_flashinfer=True).sample(logits, sample_requests))
            if (logits.gather(1, tokens[:, None].to(self.device)) < logits.topk(3).values[:, -1:]).any():
                raise ArithmeticError("it sampled a token that top_k rules out")

        kernel = self._checks.first_that_works("sampler", vocabulary_size, self._choice.sampler, trial)
        if kernel not in self._samplers:
            self._samplers[kernel] = DeviceSampler(self._target, uses_flashinfer=kernel == "flashinfer")
        return self._samplers[kernel]

    def _noise(self, rows: int, width: int) -> Tensor:
        return noise(rows, width, self.device, self._target.dtype)
