"""Reads, as plain data, all that the choice of kernels depends on: GPUs, packages and variables."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from dataclasses import dataclass, replace

import torch

from octavo.config.machine import usable_cores

INSTRUCTION_SET_VARIABLE = "OCTAVO_CPU_ISA"
ATTENTION_VARIABLE = "VLLM_ATTENTION_BACKEND"
SAMPLER_VARIABLE = "VLLM_USE_FLASHINFER_SAMPLER"

# The KiB that a block of threads may ask for, which older versions of torch do not report.
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_DRIVER_TIMEOUT_SECONDS = 10
_SHM = "/dev/shm"


@dataclass(frozen=True)
class Gpu:
    # As torch counts, so after CUDA_VISIBLE_DEVICES.
    index: int
    name: str
    # Such as 89 for sm_89.
    capability: int
    memory_bytes: int
    # The most bytes that one block of threads may use.
    shared_memory: int
    multiprocessor_count: int

    def __str__(self) -> str:
        return f"cuda:{self.index} ({self.name}, sm_{self.capability})"


@dataclass(frozen=True, kw_only=True)
class Environment:
    # As `sys.platform`.
    platform: str = "linux"
    cores: int = 1
    # The free bytes in /dev/shm, where there is one.
    free_shm: int | None = None
    # Those that the native kernels can use here, best first. Empty if they did not load, and `native_error` says why.
    instruction_sets: tuple[str, ...] = ()
    native_error: str | None = None
    native_head_limit: int = 0

    torch_version: str = ""
    # None for a build without CUDA.
    cuda_version: str | None = None
    # What torch was compiled for, such as sm_80 and compute_90.
    torch_architectures: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    # Only where torch has no GPU: what it said, and the names of the GPUs that the driver has all the same.
    cuda_error: str | None = None
    unreachable_gpus: tuple[str, ...] = ()

    # None if not installed.
    triton_version: str | None = None
    flashinfer_version: str | None = None
    # Of cuda-bindings, through which NVRTC's kernels are compiled and launched.
    bindings_version: str | None = None
    # Triton compiles a launcher in C for each kernel.
    has_c_compiler: bool = True
    has_python_headers: bool = True
    # FlashInfer compiles its kernels with these two, unless a package has brought them.
    has_nvcc: bool = False
    has_ninja: bool = False
    has_flashinfer_kernels: bool = False

    # Variables.
    asked_instruction_set: str | None = None
    asked_attention: str | None = None
    asked_flashinfer_sampler: str | None = None
    visible_devices: str | None = None
    interprets_triton: bool = False


def read_environment() -> Environment:
    """Imports neither Triton nor FlashInfer, and allocates nothing on a GPU."""
    gpus, cuda_error = _read_gpus()
    environment = Environment(
        platform=sys.platform,
        cores=usable_cores(),
        free_shm=shutil.disk_usage(_SHM).free if sys.platform == "linux" and os.path.isdir(_SHM) else None,
        torch_version=str(torch.__version__),
        cuda_version=torch.version.cuda,
        torch_architectures=tuple(torch.cuda.get_arch_list()) if gpus else (),
        gpus=gpus,
        cuda_error=cuda_error,
        unreachable_gpus=() if gpus else _ask_driver(),
        triton_version=_package_version("triton", "triton", "triton-windows", "pytorch-triton"),
        flashinfer_version=_package_version("flashinfer", "flashinfer-python", "flashinfer"),
        bindings_version=_package_version("cuda.bindings", "cuda-bindings"),
        # Triton for Windows brings a compiler of its own.
        has_c_compiler=sys.platform == "win32" or bool(_variable("CC") or shutil.which("gcc") or shutil.which("clang")),
        has_python_headers=_has_python_headers(),
        has_nvcc=_has_nvcc(),
        has_ninja=bool(shutil.which("ninja")),
        has_flashinfer_kernels=_is_installed("flashinfer_jit_cache"),
        asked_instruction_set=_variable(INSTRUCTION_SET_VARIABLE),
        asked_attention=_variable(ATTENTION_VARIABLE),
        asked_flashinfer_sampler=_variable(SAMPLER_VARIABLE),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        interprets_triton=(_variable("TRITON_INTERPRET") or "").lower() in ("1", "true", "on", "yes", "y"),
    )
    try:
        from octavo.ops.cpu import _native
    except ImportError as error:
        return replace(environment, native_error=str(error))
    instruction_sets = tuple(_native.usable_instruction_sets())
    return replace(environment, instruction_sets=instruction_sets, native_head_limit=_native.MAX_HEAD_SIZE)


def _read_gpus() -> tuple[tuple[Gpu, ...], str | None]:
    # A ROCm build answers for AMD's GPUs under the name cuda too.
    if torch.version.cuda is None:
        return (), None
    # torch tells of an old driver, or of a GPU that it has no kernels for, in a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return tuple(_read_gpu(index) for index in range(torch.cuda.device_count())), None
        except Exception as error:
            return (), _first_line(error)
    return (), _first_line(caught[0].message) if caught else None


def _read_gpu(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    capability = 10 * gpu.major + gpu.minor
    known_limit = _SHARED_KIB.get(capability, 99 if capability > 80 else 48) << 10
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", known_limit)
    return Gpu(index, gpu.name, capability, gpu.total_memory, shared_memory, gpu.multi_processor_count)


def _ask_driver() -> tuple[str, ...]:
    # WSL keeps the driver's programs in a folder that is not always on the path.
    program = shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")
    if program is None:
        return ()
    try:
        names = subprocess.run(
            [program, "--query-gpu=name", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_DRIVER_TIMEOUT_SECONDS,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(name.strip() for name in names.splitlines() if name.strip())


def _has_python_headers() -> bool:
    # Where Triton looks. Debian's default scheme is another.
    folder = sysconfig.get_path("include", "nt" if sys.platform == "win32" else "posix_prefix")
    return os.path.isfile(os.path.join(folder, "Python.h"))


def _has_nvcc() -> bool:
    home = _variable("CUDA_HOME") or _variable("CUDA_PATH")
    candidates = [os.path.join(home, "bin", "nvcc")] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return any(map(shutil.which, candidates))


def _is_installed(module: str) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    # An uninstall can leave an empty folder, which counts as a namespace package.
    return spec is not None and spec.origin is not None


def _package_version(module: str, *distributions: str) -> str | None:
    if not _is_installed(module):
        return None
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "unknown"


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _first_line(error: object) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
