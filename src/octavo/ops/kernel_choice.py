"""What each GPU kernel can serve, and so the candidates for each kind of layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from octavo.ops.hardware import SAMPLER_VARIABLE, Environment, Gpu
from octavo.ops.interface import AttentionSpec
from octavo.ops.notes import Note, type_name
from octavo.ops.preferences import Preference

Kernel = Literal["native", "flashinfer", "triton", "float8", "nvrtc", "torch"]
KERNEL_NAMES: dict[Kernel, str] = {
    "native": "Octavo's C++",
    "flashinfer": "FlashInfer",
    "triton": "Triton",
    "float8": "Triton in FP8",
    "nvrtc": "NVRTC",
    "torch": "PyTorch",
}

FLASHINFER_RANGE = ">=0.7,<0.8"
_FLASHINFER_CAPABILITY = 75
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_TRITON_RANGE = ">=3.1"
# Below this, Triton's products use no tensor cores, and some do not compile.
_TRITON_CAPABILITY = 80
_HEAD_SIZES = range(8, 513)
_FLOAT8_CAPABILITY = 89


def triton_obstacle(environment: Environment, gpu: Gpu) -> str | None:
    if gpu.capability < _TRITON_CAPABILITY:
        return f"Triton needs sm_{_TRITON_CAPABILITY}, and {gpu.name} is sm_{gpu.capability}"
    if environment.triton_version is None:
        package = "triton-windows" if environment.platform == "win32" else "triton"
        return f"Triton is not installed (install the version of {package} that goes with your torch)"
    # A build from source may have no version, and the check at start-up then decides.
    if _is_within(environment.triton_version, _TRITON_RANGE) is False:
        return f"Triton {environment.triton_version} is too old (install triton{_TRITON_RANGE})"
    if environment.interprets_triton:
        return "TRITON_INTERPRET would run Triton's kernels on the CPU (unset it)"
    if not environment.has_c_compiler:
        return "Triton needs a C compiler (install gcc, or set CC)"
    if not environment.has_python_headers:
        return "Triton needs Python.h (install Python's headers: python3-dev on Debian and Ubuntu)"
    return None


def nvrtc_obstacle(environment: Environment) -> str | None:
    if (environment.cuda_version or "").startswith("11."):
        return f"NVRTC's kernels need a torch for CUDA 12 or later, and this one is for {environment.cuda_version}"
    if environment.bindings_version is None:
        return "NVRTC's kernels need NVIDIA's bindings (pip install cuda-bindings)"
    return None


def flashinfer_obstacle(environment: Environment, gpu: Gpu) -> str | None:
    install = f"pip install 'flashinfer-python{FLASHINFER_RANGE}'"
    if gpu.capability < _FLASHINFER_CAPABILITY:
        return f"FlashInfer needs sm_{_FLASHINFER_CAPABILITY}, and {gpu.name} is sm_{gpu.capability}"
    if environment.flashinfer_version is None:
        return f"FlashInfer is not installed ({install if environment.platform == 'linux' else 'it is made for Linux'})"
    if not _is_within(environment.flashinfer_version, FLASHINFER_RANGE):
        return f"FlashInfer {environment.flashinfer_version} is not a supported version ({install})"
    if not (environment.has_flashinfer_kernels or environment.has_nvcc):
        return "FlashInfer cannot build its kernels (install the CUDA toolkit, or set CUDA_HOME)"
    if not (environment.has_flashinfer_kernels or environment.has_ninja):
        return "FlashInfer needs ninja on PATH to build its kernels (pip install ninja, and activate the environment)"
    return None


def _head_limit(name: str, spec: AttentionSpec) -> str | None:
    if spec.head_size in _HEAD_SIZES:
        return None
    return f"the {name} kernel takes head sizes from {_HEAD_SIZES[0]} to {_HEAD_SIZES[-1]}, not {spec.head_size}"


def _is_within(version: str, versions: str) -> bool | None:
    try:
        return SpecifierSet(versions).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return None


@dataclass(frozen=True)
class GpuKernels:
    """Each method gives the candidates in order, and adds a note if the first is not the one that was wanted."""

    environment: Environment
    gpu: Gpu
    dtype: torch.dtype
    cache_dtype: torch.dtype
    is_interpreted: bool
    notes: list[Note]

    def attention(self, spec: AttentionSpec, preference: Preference | None) -> tuple[Kernel, ...]:
        # Its own limits come first: there is no use in installing what could not serve the layer.
        flashinfer = self._flashinfer_limit(spec) or self._flashinfer_obstacle
        nvrtc = _head_limit("NVRTC", spec) or self._nvrtc_obstacle
        obstacles: dict[Kernel, str | None] = {"triton": self._triton_attention(spec), "flashinfer": flashinfer}
        return self._order("attention", preference, obstacles | {"nvrtc": nvrtc})

    def tower_attention(self, spec: AttentionSpec, preference: Preference | None) -> tuple[Kernel, ...]:
        obstacles: dict[Kernel, str | None] = {"triton": self._triton_attention(spec)}
        if preference and preference.kernel == "flashinfer":
            obstacles["flashinfer"] = "FlashInfer serves only layers with a cache"
        return self._order("the vision tower's attention", preference, obstacles)

    def products(self, is_quantized: bool) -> tuple[Kernel, ...]:
        """Of quantised weights. Norms and activations have the same needs."""
        triton, nvrtc = self._triton_obstacle, self._nvrtc_obstacle
        layers = "norms and quantised products" if is_quantized else "norms"
        if triton and nvrtc:
            packed = "; weights stay packed, and are widened for each product, which is slow" * is_quantized
            self.notes.append(Note(True, f"{layers} use PyTorch, because {triton}, and {nvrtc}{packed}"))
        elif triton:
            self.notes.append(Note(False, f"{layers} use NVRTC, and any experts PyTorch, because {triton}"))
        obstacles: dict[Kernel, str | None] = {"triton": triton, "nvrtc": nvrtc, "torch": None}
        return tuple(kernel for kernel, obstacle in obstacles.items() if obstacle is None)

    def large_products(self) -> tuple[Kernel, ...]:
        """What goes ahead of Triton's fused product for many tokens. FP8 serves only weights of that type."""
        if self._triton_obstacle is not None:
            return ()
        has_float8 = self.gpu.capability >= _FLOAT8_CAPABILITY and self.dtype != torch.float32
        usable: dict[Kernel, bool] = {"float8": has_float8, "nvrtc": self._nvrtc_obstacle is None}
        return tuple(kernel for kernel in usable if usable[kernel])

    def sampler(self, wants_flashinfer: bool) -> tuple[Kernel, ...]:
        if not wants_flashinfer:
            return ("torch",)
        preference = Preference(SAMPLER_VARIABLE, "flashinfer")
        return self._order("sampling", preference, {"flashinfer": self._flashinfer_obstacle})

    def _order(
        self, layer: str, preference: Preference | None, obstacles: Mapping[Kernel, str | None]
    ) -> tuple[Kernel, ...]:
        """`obstacles` is in the default order, and lacks PyTorch, which has none."""
        wanted = preference.kernel if preference else None
        if wanted == "torch":
            return ("torch",)
        order: list[Kernel] = [*sorted(obstacles, key=lambda kernel: kernel != wanted), "torch"]
        candidates = tuple(kernel for kernel in order if obstacles.get(kernel) is None)
        reasons = [str(obstacles[kernel]) for kernel in order[: order.index(candidates[0])]]
        if preference and wanted is None:
            reasons.insert(0, "Octavo has no such back end")
        if reasons:
            despite = f" despite {preference.setting}" if preference and candidates[0] != wanted else ""
            text = f"{layer} uses {KERNEL_NAMES[candidates[0]]}{despite}, because {', and '.join(reasons)}"
            self.notes.append(Note(False, text))
        return candidates

    @property
    def _triton_obstacle(self) -> str | None:
        return None if self.is_interpreted else triton_obstacle(self.environment, self.gpu)

    @property
    def _nvrtc_obstacle(self) -> str | None:
        return "NVRTC's kernels need a GPU" if self.is_interpreted else nvrtc_obstacle(self.environment)

    @property
    def _flashinfer_obstacle(self) -> str | None:
        return "FlashInfer needs a GPU" if self.is_interpreted else flashinfer_obstacle(self.environment, self.gpu)

    def _triton_attention(self, spec: AttentionSpec) -> str | None:
        return _head_limit("Triton", spec) or self._triton_obstacle

    def _flashinfer_limit(self, spec: AttentionSpec) -> str | None:
        if self.dtype == torch.float32:
            return "FlashInfer does not take float32"
        if self.cache_dtype != self.dtype and self.cache_dtype.itemsize > 1:
            return f"FlashInfer takes no {type_name(self.cache_dtype)} cache beside {type_name(self.dtype)} activations"
        if spec.head_size not in _FLASHINFER_HEAD_SIZES:
            return f"FlashInfer takes head sizes {', '.join(map(str, _FLASHINFER_HEAD_SIZES))}, not {spec.head_size}"
        if spec.has_sinks:
            return "Octavo gives FlashInfer no attention sinks"
        if spec.sees_whole_images:
            return "Octavo gives FlashInfer no layer in which an image's tokens see each other"
        return None
