"""Chooses the back end, before any weight is read."""

from __future__ import annotations

import os
from collections.abc import Sequence

from octavo.config.arguments import EngineArgs
from octavo.config.machine import usable_cores
from octavo.errors import ConfigurationError
from octavo.logs import logger
from octavo.ops.interface import AttentionSpec, Ops
from octavo.ops.reference.backend import ReferenceOps

INSTRUCTION_SET_VARIABLE = "OCTAVO_CPU_ISA"


def select_ops(arguments: EngineArgs, layers: Sequence[AttentionSpec]) -> Ops:
    if arguments.backend != "reference":
        obstacle = _cpu_obstacle(layers)
        if obstacle is None:
            from octavo.ops.cpu.backend import CpuOps

            return CpuOps(_instruction_set(), arguments.num_threads or usable_cores(), eager=arguments.enforce_eager)
        if arguments.backend == "cpu":
            raise ConfigurationError(f"The cpu back end cannot run: {obstacle}. Or pass --backend reference.")
        logger.warning("using the slow reference back end, because %s", obstacle)
    if arguments.num_threads is not None:
        logger.warning("num_threads has no effect on the reference back end; call torch.set_num_threads")
    return ReferenceOps()


def _cpu_obstacle(layers: Sequence[AttentionSpec]) -> str | None:
    try:
        from octavo.ops.cpu import _native
    except ImportError as error:
        return f"the native kernels did not load ({error}). Install a C++ compiler, then Octavo again"
    head_size = max(layer.head_size for layer in layers)
    if head_size > _native.MAX_HEAD_SIZE:
        return f"the native kernels take head sizes up to {_native.MAX_HEAD_SIZE}, and the model's is {head_size}"
    return None


def _instruction_set() -> str:
    from octavo.ops.cpu import _native

    usable = _native.usable_instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE, "").strip().lower() or usable[0]
    if chosen not in usable:
        raise ConfigurationError(
            f"{INSTRUCTION_SET_VARIABLE} is {chosen!r}, but this CPU runs only: {', '.join(usable)}."
        )
    return chosen
