"""Chooses the device, the types and the kernels, before any weight is read. Nothing here reads or logs anything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.ops.gpu_choice import usable_gpus
from octavo.ops.hardware import INSTRUCTION_SET_VARIABLE, Environment, Gpu
from octavo.ops.interface import AttentionSpec
from octavo.ops.kernel_choice import FLASHINFER_RANGE, GpuKernels, Kernel
from octavo.ops.notes import Note, type_name
from octavo.ops.preferences import Preferences, read_preferences

__all__ = ["FLASHINFER_RANGE", "Choice", "Kernel", "ModelNeeds", "Note", "choose"]

_FIRST_WITH_BFLOAT16 = 80
# Docker gives a container 64 MiB.
_SHM_FOR_NCCL = 256 << 20
_INTERPRETED_GPU = Gpu(0, "Triton's interpreter", 80, 0, 163 << 10, 8)
_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_X86 = ("avx512", "avx_vnni", "avx2")


@dataclass(frozen=True)
class ModelNeeds:
    attention: Sequence[AttentionSpec]
    tower_attention: Sequence[AttentionSpec]
    stored_dtype: torch.dtype
    is_quantized: bool
    # Its activations can pass 65,504.
    is_unsafe_in_float16: bool
    # Only the residual stream does, with the results of the products that feed it, and the model marks those.
    overflows_only_in_residual: bool = False


@dataclass(frozen=True)
class Choice:
    """A tuple of kernels has the candidates in order. On a GPU the last is PyTorch's, which always works."""

    backend: Literal["cpu", "reference", "cuda"]
    # The usable ones. The first is the one to run on.
    gpus: tuple[Gpu, ...]
    # The cuda back end on the CPU, under Triton's interpreter, with a made-up GPU.
    is_interpreted: bool
    instruction_set: str | None
    # Of activations.
    dtype: torch.dtype
    cache_dtype: torch.dtype
    attention: Mapping[AttentionSpec, tuple[Kernel, ...]]
    tower_attention: Mapping[AttentionSpec, tuple[Kernel, ...]]
    products: tuple[Kernel, ...]
    rowwise: tuple[Kernel, ...]
    # And of routers and recurrent layers.
    experts: tuple[Kernel, ...]
    sampler: tuple[Kernel, ...]
    notes: tuple[Note, ...]
    # For many tokens, these go ahead of Triton's quantised products.
    large_products: tuple[Kernel, ...] = ()
    # Whether the residual stream is in float32 while the activations are in float16.
    has_wide_residual: bool = False

    @property
    def residual_dtype(self) -> torch.dtype:
        return torch.float32 if self.has_wide_residual else self.dtype


def choose(arguments: EngineArgs, environment: Environment, needs: ModelNeeds, oldest: Gpu | None = None) -> Choice:
    """Raises `ConfigurationError` only for a device, a back end or an instruction set that was asked for by name.

    All of an engine's ranks take the types that suit the `oldest` of their GPUs, which by default are this machine's.
    """
    notes: list[Note] = []
    preferences = read_preferences(arguments, environment, notes)
    backend, device = arguments.backend, arguments.device
    if device != "auto" and backend != "auto" and (backend == "cuda") == (device == "cpu"):
        raise ConfigurationError(f"The {backend} back end does not run on the device {device}. Drop one of the two.")
    if device == "cpu" or backend in ("cpu", "reference"):
        return _choose_on_cpu(arguments, environment, needs, preferences, notes)

    can_interpret = environment.interprets_triton and environment.triton_version is not None
    is_interpreted = backend == "cuda" and can_interpret and not environment.gpus
    gpus = (_INTERPRETED_GPU,) if is_interpreted else usable_gpus(arguments, environment, notes)
    if not gpus:
        return _choose_on_cpu(arguments, environment, needs, preferences, notes)

    if is_interpreted:
        notes.append(Note(True, "there is no GPU, so Triton's interpreter runs the kernels on the CPU, very slowly"))
        dtype = _DTYPES.get(arguments.dtype, torch.float32)
    else:
        oldest = oldest or min(gpus[: arguments.rank_count], key=lambda gpu: gpu.capability)
        dtype = _gpu_dtype(_DTYPES.get(arguments.dtype), oldest, needs, notes)
        _note_small_shm(arguments, environment, notes)
    has_wide_residual = dtype == torch.float16 and needs.overflows_only_in_residual
    if has_wide_residual:
        notes.append(Note(False, "the residual stream is in float32, because this model's can overflow in float16"))
    cache_dtype = _DTYPES.get(arguments.kv_cache_dtype, dtype)
    if arguments.num_threads is not None:
        notes.append(Note(False, "num_threads has no effect on a GPU"))
    if arguments.mm_encoder_attn_backend is not None and not needs.tower_attention:
        notes.append(Note(False, "mm_encoder_attn_backend has no effect: the model has no vision tower"))
    kernels = GpuKernels(environment, gpus[0], dtype, cache_dtype, is_interpreted, notes)
    products = kernels.products(needs.is_quantized)
    return Choice(
        backend="cuda",
        gpus=gpus,
        is_interpreted=is_interpreted,
        instruction_set=None,
        dtype=dtype,
        cache_dtype=cache_dtype,
        attention={spec: kernels.attention(spec, preferences.attention) for spec in needs.attention},
        tower_attention={spec: kernels.tower_attention(spec, preferences.tower) for spec in needs.tower_attention},
        products=products,
        rowwise=products,
        experts=tuple(kernel for kernel in products if kernel != "nvrtc"),
        large_products=kernels.large_products(),
        has_wide_residual=has_wide_residual,
        sampler=kernels.sampler(preferences.wants_flashinfer_sampler),
        # Layers of several kinds often have one reason.
        notes=tuple(dict.fromkeys(notes)),
    )


def _gpu_dtype(asked: torch.dtype | None, gpu: Gpu, needs: ModelNeeds, notes: list[Note]) -> torch.dtype:
    has_bfloat16 = gpu.capability >= _FIRST_WITH_BFLOAT16
    wanted = asked or needs.stored_dtype
    if asked is None and needs.is_quantized and wanted == torch.float32:
        # Codes of 8 bits or fewer gain nothing from float32, and would lose the tensor cores.
        wanted = torch.bfloat16 if has_bfloat16 else torch.float16

    needs_float32 = needs.is_unsafe_in_float16 and not needs.overflows_only_in_residual
    if wanted == torch.float16 and needs.is_unsafe_in_float16:
        if asked is None and (has_bfloat16 or needs_float32):
            safe = torch.bfloat16 if has_bfloat16 else torch.float32
            notes.append(Note(False, f"using {type_name(safe)}, because this model can overflow in float16"))
            return safe
        if needs_float32:
            notes.append(Note(True, "this model can overflow in float16, and then writes nonsense; drop --dtype"))
    if wanted == torch.bfloat16 and not has_bfloat16:
        dtype = torch.float32 if needs_float32 else torch.float16
        also = ", and this model can overflow in float16" if needs_float32 else ""
        notes.append(Note(asked is not None, f"using {type_name(dtype)}, because {gpu.name} has no bfloat16{also}"))
        return dtype
    return wanted


def _note_small_shm(arguments: EngineArgs, environment: Environment, notes: list[Note]) -> None:
    """GPUs that reach each other directly need none, so this refuses nothing."""
    is_split = arguments.tensor_parallel_size * arguments.pipeline_parallel_size > 1
    if is_split and environment.free_shm is not None and environment.free_shm < _SHM_FOR_NCCL:
        text = f"/dev/shm has only {environment.free_shm >> 20} MiB free, and NCCL may fail or hang for lack of it"
        notes.append(Note(True, f"{text}; give a container --ipc=host or --shm-size=1g"))


def _choose_on_cpu(
    arguments: EngineArgs, environment: Environment, needs: ModelNeeds, preferences: Preferences, notes: list[Note]
) -> Choice:
    is_native = arguments.backend != "reference"
    if is_native and (obstacle := _native_obstacle(environment, needs)):
        if arguments.backend == "cpu":
            raise ConfigurationError(f"The cpu back end cannot run: {obstacle}. Or pass --backend reference.")
        notes.append(Note(True, f"using the slow reference back end, because {obstacle}"))
        is_native = False
    if not is_native and arguments.num_threads is not None:
        notes.append(Note(True, "num_threads has no effect on the reference back end; call torch.set_num_threads"))
    if preferences.settings:
        verb = "has" if len(preferences.settings) == 1 else "have"
        notes.append(Note(False, f"{' and '.join(preferences.settings)} {verb} no effect on a CPU"))

    instruction_set = _instruction_set(environment) if is_native else None
    # Both have more bits than bfloat16, and x86 multiplies int16 at twice the rate of floats.
    narrow = torch.int16 if instruction_set in _X86 else torch.float16
    is_float32 = _DTYPES.get(arguments.dtype, needs.stored_dtype) == torch.float32
    kernels: tuple[Kernel, ...] = ("native",) if is_native else ("torch",)
    return Choice(
        backend="cpu" if is_native else "reference",
        gpus=(),
        is_interpreted=False,
        instruction_set=instruction_set,
        dtype=torch.float32,
        cache_dtype=_DTYPES.get(arguments.kv_cache_dtype, torch.float32 if is_float32 else narrow),
        attention=dict.fromkeys(needs.attention, kernels),
        tower_attention=dict.fromkeys(needs.tower_attention, kernels),
        products=kernels,
        rowwise=kernels,
        experts=kernels,
        sampler=kernels,
        notes=tuple(notes),
    )


def _native_obstacle(environment: Environment, needs: ModelNeeds) -> str | None:
    if not environment.instruction_sets:
        return (
            f"the native kernels did not load ({environment.native_error}). Install a C++ compiler, then Octavo again"
        )
    head_size = max((spec.head_size for spec in (*needs.attention, *needs.tower_attention)), default=0)
    if head_size > environment.native_head_limit:
        return (
            f"the native kernels take head sizes up to {environment.native_head_limit}, and the model's is {head_size}"
        )
    return None


def _instruction_set(environment: Environment) -> str:
    usable = environment.instruction_sets
    chosen = (environment.asked_instruction_set or usable[0]).lower()
    if chosen not in usable:
        raise ConfigurationError(
            f"{INSTRUCTION_SET_VARIABLE} is {chosen!r}, but this CPU runs only: {', '.join(usable)}."
        )
    return chosen
