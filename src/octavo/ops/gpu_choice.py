"""Which GPUs can be used, and why the others cannot."""

from __future__ import annotations

import re

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.ops.hardware import Environment, Gpu
from octavo.ops.notes import Note

# Older GPUs have no arithmetic in float16.
OLDEST_CAPABILITY = 60
_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)([af]?)")


def usable_gpus(arguments: EngineArgs, environment: Environment, notes: list[Note]) -> tuple[Gpu, ...]:
    """The one to run on comes first. Empty only where the arguments leave the CPU open."""
    obstacles = {gpu: gpu_obstacle(gpu, environment) for gpu in environment.gpus}
    usable = [gpu for gpu in environment.gpus if obstacles[gpu] is None]
    if ":" in arguments.device and environment.gpus:
        asked = next((gpu for gpu in environment.gpus if arguments.device == f"cuda:{gpu.index}"), None)
        if asked is None:
            raise ConfigurationError(
                f"There is no {arguments.device}. Give --device one of: {', '.join(map(str, environment.gpus))}."
            )
        if obstacles[asked]:
            raise ConfigurationError(f"{asked} cannot be used: {obstacles[asked]}. Or drop --device.")
        return (asked, *(gpu for gpu in usable if gpu != asked))

    passed_over = [f"{gpu} is passed over: {obstacle}" for gpu, obstacle in obstacles.items() if obstacle]
    if not usable and (arguments.device != "auto" or arguments.backend == "cuda"):
        flag = "--backend" if arguments.backend == "cuda" else "--device"
        reason = "; ".join(passed_over) or _why_no_gpus(environment)
        raise ConfigurationError(f"No GPU can be used: {reason}. Or drop {flag}, to run on the CPU.")
    notes += [Note(True, text) for text in passed_over]
    if not environment.gpus and (environment.unreachable_gpus or environment.cuda_error):
        notes.append(Note(not _hides_all(environment), f"running on the CPU, because {_why_no_gpus(environment)}"))
    return tuple(usable)


def gpu_obstacle(gpu: Gpu, environment: Environment) -> str | None:
    if gpu.capability < OLDEST_CAPABILITY:
        return f"it is too old, since Octavo needs sm_{OLDEST_CAPABILITY} or later"
    built = environment.torch_architectures
    if built and not any(_runs_on(architecture, gpu.capability) for architecture in built):
        return (
            f"torch {environment.torch_version} has no kernels for it, only for {', '.join(built)}. "
            f"Install a build that has, from {_TORCH_BUILDS}"
        )
    return None


def _runs_on(architecture: str, capability: int) -> bool:
    match = _ARCHITECTURE.fullmatch(architecture)
    if match is None:
        # An unknown architecture name is no reason to reject a GPU.
        return True
    kind, built, suffix = match[1], int(match[2]), match[3]
    if suffix == "a":
        return capability == built
    # The driver compiles PTX for any later GPU. Machine code runs within its own generation.
    return capability >= built and ((kind == "compute" and not suffix) or capability // 10 == built // 10)


def _hides_all(environment: Environment) -> bool:
    return environment.visible_devices is not None and environment.visible_devices.strip() in ("", "-1")


def _why_no_gpus(environment: Environment) -> str:
    names = ", ".join(dict.fromkeys(environment.unreachable_gpus))
    if _hides_all(environment):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if environment.cuda_version is None:
        found = f"this machine has an NVIDIA GPU ({names}), but " if names else ""
        remedy = f"Install a CUDA build, from {_TORCH_BUILDS}"
        return f"{found}torch {environment.torch_version} is built without CUDA. {remedy}"
    if not (names or environment.cuda_error):
        return "torch finds no NVIDIA GPU. Check the driver with nvidia-smi, and give a container --gpus all"
    said = f" ({environment.cuda_error})" if environment.cuda_error else ""
    remedy = f"that the NVIDIA driver supports CUDA {environment.cuda_version}"
    if environment.visible_devices is not None:
        remedy = f"CUDA_VISIBLE_DEVICES, which is {environment.visible_devices!r}, and {remedy}"
    return f"torch cannot reach {names or 'any gpu'}{said}. Check {remedy}"
