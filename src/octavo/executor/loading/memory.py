"""Whether a model fits, and how much memory is left for its KV cache. Start-up and `octavo doctor` both ask here."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from octavo.common.logs import logger
from octavo.config import machine
from octavo.config.cache_layout import CacheCost
from octavo.config.cache_size import GIB, count_blocks, is_size_given
from octavo.config.machine import describe_size
from octavo.errors import ConfigurationError
from octavo.executor.loading.plan import ModelPlan
from octavo.models.adaptable import AdaptableModel
from octavo.models.vision.model import VisionModelSpec
from octavo.ops.interface import Ops

DEFAULT_UTILIZATION = 0.9
# For CUDA graphs, which are recorded after the cache is made.
_RESERVE = GIB // 2
# Each thread maps a stack, and glibc gives most of them a heap of 64 MiB.
_THREADS_ADDRESS_SPACE = GIB // 2
_SKIP_VARIABLE = "OCTAVO_SKIP_MEMORY_CHECK"
_SMALLER_WEIGHTS = "Quantise them (--quantization int8 or int4), take a smaller model, or free some memory"
_SMALLER_CACHE = "Lower --kv-cache-memory-bytes, --num-gpu-blocks-override or VLLM_CPU_KVCACHE_SPACE"


@dataclass(frozen=True)
class Estimate:
    """For one rank, before its weights are read."""

    # What the cache's default size is taken from.
    spare: int
    block_count: int
    # Set aside for adapters.
    adapter_bytes: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostBudget:
    """A rank's share of the machine's memory. Measured before any rank there reads weights."""

    available: int
    # With swap.
    obtainable: int
    sharers: int = 1

    @classmethod
    def measure(cls, sharers: int = 1) -> HostBudget:
        sizes = [machine.available_memory() // sharers, machine.obtainable_memory() // sharers]
        if (left := machine.address_space_left()) is not None:
            sizes = [min(size, left) for size in sizes]
        return cls(sizes[0], max(sizes), sharers)

    def estimate(self, plan: ModelPlan, weight_bytes: int, cost: CacheCost) -> Estimate:
        warnings: list[str] = []
        left = self.available - weight_bytes
        if left <= 0:
            shortage = f"The weights need {describe_size(weight_bytes)}, and {self._describe()}."
            warnings.append(self._refuse_or_warn(weight_bytes, shortage, _SMALLER_WEIGHTS + _without_tower(plan)))
        most_adapters = most_adapter_bytes(plan, self.sharers)
        # Few adapters have the highest rank, so they may not crowd the cache out.
        adapter_bytes = min(most_adapters, max(0, left) // 2)
        # Weights that swap still get a cache for one sequence. The default size is half of what is spare.
        spare = left - adapter_bytes if left > 0 else 2 * cost.measure(plan.limits.max_blocks_per_sequence)
        block_count = count_blocks(plan.arguments, plan.context_length, cost, spare)
        cache_bytes = cost.measure(block_count)
        if cache_bytes > max(0, left) and is_size_given(plan.arguments):
            shortage = (
                f"The KV cache would grow to {describe_size(cache_bytes)} beside {describe_size(weight_bytes)} of "
                f"weights, and {self._describe()}."
            )
            warnings.append(self._refuse_or_warn(weight_bytes + cache_bytes, shortage, _SMALLER_CACHE))
        elif most_adapters > max(0, left - cache_bytes):
            warnings.append(
                f"Adapters of the highest rank could take {describe_size(most_adapters)}, and "
                f"{describe_size(max(0, left - cache_bytes))} is left beside the weights and a full KV cache. "
                "Lower --max-lora-rank, --max-loras or --max-cpu-loras to what you use."
            )
        return Estimate(spare, block_count, adapter_bytes, tuple(warnings))

    def measure_spare(self, estimate: Estimate) -> int:
        """Once the weights are loaded. They take more of a limited address space than of memory."""
        left = machine.address_space_left()
        return estimate.spare if left is None else min(estimate.spare, left - _THREADS_ADDRESS_SPACE)

    def _refuse_or_warn(self, needed: int, shortage: str, remedy: str) -> str:
        if needed <= self.obtainable:
            return f"{shortage} The machine will swap, which is slow. {remedy}."
        if _skips_check():
            return f"{shortage} The system may kill this process. {remedy}."
        raise ConfigurationError(f"{shortage} {remedy}. To try anyway, set {_SKIP_VARIABLE}=1.")

    def _describe(self) -> str:
        share = f" for each of {self.sharers} ranks" if self.sharers > 1 else ""
        is_capped = (left := machine.address_space_left()) is not None and left <= self.available
        return f"{describe_size(self.available)} of memory is available{share}{' within `ulimit -v`' * is_capped}"


class GpuBudget:
    """The share of a GPU that one engine may take. Made before anything is put there."""

    def __init__(self, free: int, total: int, utilization: float | None) -> None:
        self._free_at_start = free
        self.limit = int(total * (utilization or DEFAULT_UTILIZATION))
        if free < self.limit:
            logger.warning(
                "gpu_memory_utilization allows %.1f GiB, but only %.1f GiB of the GPU is free",
                self.limit / GIB,
                free / GIB,
            )
            self.limit = free

    def estimate(self, plan: ModelPlan, weight_bytes: int, cost: CacheCost) -> Estimate:
        if weight_bytes + _RESERVE >= self.limit:
            raise ConfigurationError(
                f"The weights need {weight_bytes / GIB:.1f} GiB, and {self.limit / GIB:.1f} GiB of the GPU may be "
                "used. Quantise them (--quantization fp8 or int4), split them (--tensor-parallel-size), "
                "raise --gpu-memory-utilization, or pass --device cpu"
                f"{_without_tower(plan)}."
            )
        spare = self.limit - weight_bytes - _RESERVE
        block_count = count_blocks(plan.arguments, plan.context_length, cost, spare, is_on_gpu=True)
        # As in vLLM, a size that is given may go past the engine's share.
        if cost.measure(block_count) > (left := self._free_at_start - weight_bytes):
            raise ConfigurationError(
                f"The KV cache was given {describe_size(cost.measure(block_count))}, but the GPU has "
                f"{describe_size(left)} beside the weights. Lower --kv-cache-memory-bytes or --num-gpu-blocks-override."
            )
        return Estimate(spare, block_count)

    def measure_spare(self, ops: Ops, profile_run: Callable[[], None]) -> int:
        """The driver counts the libraries' workspaces too. PyTorch keeps the peak memory until `empty_cache`."""
        torch.cuda.empty_cache()
        try:
            profile_run()
        except torch.OutOfMemoryError:
            raise ConfigurationError(
                "The weights fit on the GPU, but the largest step does not. "
                "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len."
            ) from None
        memory = ops.gpu_memory()
        assert memory is not None
        torch.cuda.empty_cache()
        return self.limit - (self._free_at_start - memory[0]) - _RESERVE


def most_adapter_bytes(plan: ModelPlan, sharers: int = 1) -> int:
    """The slots hold this rank's part of each. The API's process keeps whole ones, in float32."""
    arguments = plan.arguments
    if not arguments.enable_lora or "generate" not in plan.tasks:
        return 0
    value_bytes = plan.conversion.dtype.itemsize if plan.choice.backend == "cpu" else 4
    in_slots = arguments.max_loras * value_bytes / (plan.parallel_rank.tensor_size * plan.parallel_rank.stage_count)
    kept = (arguments.max_cpu_loras or 4 * arguments.max_loras) * 4 / sharers
    return math.ceil(AdaptableModel(plan.spec, arguments.max_lora_rank).most_values * (in_slots + kept))


def _without_tower(plan: ModelPlan) -> str:
    has_tower = isinstance(plan.spec, VisionModelSpec)
    return ". For text alone, --language-model-only leaves the vision tower out" if has_tower else ""


def _skips_check() -> bool:
    text = os.environ.get(_SKIP_VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise ConfigurationError(f"{_SKIP_VARIABLE} must be 0 or 1, but is {text!r}.")
    return text == "1"
