"""Binds each layer of attention to the first of its chosen kernels that passes a check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from octavo.ops.choice import Choice, Kernel
from octavo.ops.cuda.checks import KernelChecks, noise, require_close, trial_angles, try_paged_attention
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.torch_attention import TorchAttention, torch_packed_attention
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm, PagedAttention, Value
from octavo.ops.reference.backend import ReferenceOps

if TYPE_CHECKING:
    from octavo.ops.cuda.flashinfer_attention import FlashInferSteps


class AttentionBinder:
    def __init__(self, target: Target, choice: Choice, checks: KernelChecks) -> None:
        self._target = target
        self._choice = choice
        self._checks = checks
        self._reference = ReferenceOps(target.device)
        self._flashinfer: FlashInferSteps | None = None

    def paged(
        self, spec: AttentionSpec, cache: CacheSpec, head_norms: Sequence[Norm], sinks: Tensor | None
    ) -> PagedAttention:
        def make(kernel: Kernel, cache: CacheSpec, steps: FlashInferSteps | None) -> PagedAttention:
            if steps is not None:
                rope = next(own for own in self._choice.rowwise if not self._checks.has_failed(own))
                return steps.attention(spec, cache, head_norms, rope=rope)
            if kernel == "torch":
                return TorchAttention(self._target, spec, cache, head_norms, sinks)
            if kernel == "nvrtc":
                from octavo.ops.cuda.nvrtc_attention import NvrtcAttention

                return NvrtcAttention(self._target, spec, cache, head_norms, sinks)
            from octavo.ops.cuda.triton_attention import TritonAttention

            return TritonAttention(self._target, spec, cache, head_norms, sinks)

        def trial(kernel: Kernel) -> None:
            steps = self._new_flashinfer() if kernel == "flashinfer" else None
            alone = replace(cache, group=0)
            layer, reference = (
                make(kernel, alone, steps),
                self._reference.paged_attention(spec, alone, head_norms, sinks),
            )
            plan = steps.plan if steps else lambda batch: None
            try_paged_attention(layer, reference, plan, spec, cache, self._target.device, self._target.dtype)

        shape = (spec, cache.dtype, len(head_norms))
        kernel = self._checks.first_that_works("attention", shape, self._choice.attention[spec], trial)
        if kernel == "flashinfer":
            self._flashinfer = self._flashinfer or self._new_flashinfer()
        return make(kernel, cache, self._flashinfer if kernel == "flashinfer" else None)

    def packed(self, spec: AttentionSpec, head_norms: Sequence[Norm]) -> Callable[[Value, Value, Value], Value]:
        def make(kernel: Kernel) -> Callable[[Value, Value, Value], Value]:
            if kernel == "torch":
                return torch_packed_attention(self._target, spec, head_norms)
            from octavo.ops.cuda.triton_attention import triton_packed_attention

            return triton_packed_attention(self._target, spec, head_norms)

        def trial(kernel: Kernel) -> None:
            device, dtype = self._target.device, self._target.dtype
            qkv = noise(40, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size, device, dtype)
            angles = trial_angles(40, spec.head_size, device)
            starts = torch.tensor([0, 4, 40], dtype=torch.int32, device=device)
            expected = self._reference.packed_attention(spec, head_norms)(qkv.float(), angles, starts)
            require_close(make(kernel)(qkv, angles, starts), expected)

        shape = (spec, len(head_norms))
        return make(self._checks.first_that_works("tower attention", shape, self._choice.tower_attention[spec], trial))

    def _new_flashinfer(self) -> FlashInferSteps:
        from octavo.ops.cuda.flashinfer_attention import FlashInferSteps

        return FlashInferSteps(self._target)

    def plan(self, batch: Batch, graph_size: int | None) -> None:
        if self._flashinfer is not None:
            self._flashinfer.plan(batch, graph_size)
