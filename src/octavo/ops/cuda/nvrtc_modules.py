"""Compiles the sources in `kernels/` with the NVRTC that comes with PyTorch, and launches them through the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any, TypeAlias

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

# As in kernels/numbers.cuh.
THREADS = 128
WARPS = THREADS // 32
SOURCES = files("octavo.ops.cuda") / "kernels"

# The grid, and then the kernel's arguments: tensors or None for pointers, and Python's numbers for int and float.
Launch: TypeAlias = Callable[..., None]
Constants: TypeAlias = Mapping[str, int | str | torch.dtype]

_TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "Bfloat",
    torch.float8_e4m3fn: "E4m3",
    torch.float8_e5m2: "E5m2",
    torch.uint8: "Byte",
    torch.int8: "Signed",
}
_SCALARS = {int: ctypes.c_int, float: ctypes.c_float}


def load_kernels(device: torch.device, file: str, names: tuple[str, ...], constants: Constants) -> list[Launch]:
    """Each constant becomes a macro. Layers with the same ones share a module, which lasts as long as the process."""
    macros = [f"#define {name} {_spell(value)}\n" for name, value in constants.items()]
    return _load(device, f'{"".join(macros)}#include "{file}"\n', names)


def compile_cubin(source: str, capability: int) -> bytes:
    """Needs no GPU. Machine code also runs on the later GPUs of its generation, which NVRTC may not know."""
    architecture = capability if capability in _result(nvrtc.nvrtcGetSupportedArchs()) else capability // 10 * 10
    headers = {path.name.encode(): path.read_bytes() for path in SOURCES.iterdir()}
    program = _result(
        nvrtc.nvrtcCreateProgram(source.encode(), b"octavo.cu", len(headers), list(headers.values()), list(headers))
    )
    try:
        options = [b"--std=c++17", f"--gpu-architecture=sm_{architecture}".encode()]
        if nvrtc.nvrtcCompileProgram(program, len(options), options) != (nvrtc.nvrtcResult.NVRTC_SUCCESS,):
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(log.rstrip(b"\0").decode(errors="replace"))
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _load(device: torch.device, source: str, names: tuple[str, ...]) -> list[Launch]:
    major, minor = torch.cuda.get_device_capability(device)
    cubin = compile_cubin(source, 10 * major + minor)
    _result(driver.cuInit(0))
    # The one that PyTorch uses.
    context = _result(driver.cuDevicePrimaryCtxRetain(_result(driver.cuDeviceGet(device.index))))
    _result(driver.cuCtxSetCurrent(context))
    module = _result(driver.cuModuleLoadData(cubin))
    return [partial(_launch, device, context, _result(driver.cuModuleGetFunction(module, n.encode()))) for n in names]


def _launch(device: torch.device, context: Any, function: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    if 0 in grid:
        return
    values = tuple(each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each for each in arguments)
    types = tuple(_SCALARS.get(type(each), ctypes.c_void_p) for each in arguments)
    stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    # A thread has no context until PyTorch first calls the runtime on it.
    _result(driver.cuCtxSetCurrent(context))
    _result(driver.cuLaunchKernel(function, *(*grid, 1, 1)[:3], THREADS, 1, 1, 0, stream, (values, types), 0))


def _spell(value: int | str | torch.dtype) -> int | str:
    return _TYPES[value] if isinstance(value, torch.dtype) else value if isinstance(value, str) else int(value)


def _read(program: Any, read_size: Callable[..., Any], read: Callable[..., Any]) -> bytes:
    # The bindings write into it.
    buffer = b" " * int(_result(read_size(program)))
    _result(read(program, buffer))
    return buffer


def _result(returned: tuple[Any, ...]) -> Any:
    """Each of NVIDIA's functions gives a status first."""
    status, *results = returned
    if status.value:
        raise RuntimeError(f"CUDA reports {status.name}")
    return results[0] if results else None
