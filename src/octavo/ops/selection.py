"""Opens the back end that was chosen. Each is imported only if it is used."""

from __future__ import annotations

import torch

from octavo.ops.choice import Choice
from octavo.ops.interface import Ops
from octavo.ops.reference.backend import ReferenceOps


def device_of(choice: Choice) -> torch.device:
    is_on_gpu = choice.gpus and not choice.is_interpreted
    return torch.device("cuda", choice.gpus[0].index) if is_on_gpu else torch.device("cpu")


def open_ops(choice: Choice, thread_count: int | None, *, eager: bool) -> Ops:
    if choice.backend == "cpu":
        from octavo.ops.cpu.backend import CpuOps

        assert choice.instruction_set is not None
        return CpuOps(choice.instruction_set, thread_count, eager=eager)
    if choice.backend == "cuda":
        from octavo.ops.cuda.backend import CudaOps
        from octavo.ops.cuda.target import Target

        gpu = choice.gpus[0]
        limits = (gpu.capability, gpu.shared_memory, gpu.multiprocessor_count)
        return CudaOps(Target(device_of(choice), choice.dtype, *limits, choice.has_wide_residual), choice, eager=eager)
    return ReferenceOps()
