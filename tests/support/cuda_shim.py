"""Runs the sources that NVRTC compiles on the CPU, under AddressSanitizer and UBSan, in place of a GPU."""

import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from tests.support.cuda import HAS_GPU

_SHIM = Path(__file__).with_suffix(".h")
_BUILDS = Path(__file__).parents[2] / "build/cuda-shim"
# Older sanitizers cannot place their memory beside a program at a random address. The fibers use no shadow stack.
_FLAGS = "-std=c++17 -g1 -no-pie -fcf-protection=none -fsanitize=address,undefined -fno-sanitize-recover=all"


@contextmanager
def nvrtc_kernels():
    """Within it, those kernels run: on the GPU if there is one."""
    pytest.importorskip("cuda.bindings")
    from octavo.ops.cuda import nvrtc_modules

    with ExitStack() as stack:
        if not HAS_GPU:
            if shutil.which("g++") is None or os.name != "posix":
                pytest.skip("needs an NVIDIA GPU, or g++ with its sanitizers")
            load = cache(partial(_load, stack, Path(str(nvrtc_modules.SOURCES))))
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(nvrtc_modules, "_load", load)
        yield


def _load(stack, sources, device, source, names):
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = stack.enter_context(subprocess.Popen([_build(sources, source, names)], env=environment, **pipes))
    return [partial(_launch, process, index) for index in range(len(names))]


def _build(sources, source, names):
    text = f'#include "{_SHIM.name}"\n{source}int main() {{ return shim::serve({", ".join(names)}); }}\n'
    inputs = [_FLAGS, text, *(path.read_text() for path in (_SHIM, *sorted(sources.iterdir())))]
    program = _BUILDS / hashlib.sha256("".join(inputs).encode()).hexdigest()[:16]
    if not program.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        draft = program.with_suffix(f".{os.getpid()}")
        command = ["g++", *_FLAGS.split(), f"-I{_SHIM.parent}", f"-I{sources}", "-o", draft, "-xc++", "-"]
        compiled = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not compiled.returncode, compiled.stderr
        draft.replace(program)
    return program


def _launch(process, index, grid, *arguments):
    if 0 in grid:
        return
    message, buffers = [struct.pack("=5i", index, *(*grid, 1, 1)[:3], len(arguments))], []
    for argument in arguments:
        if type(argument) in (int, float):
            kind = type(argument).__name__[0]
            message.append(struct.pack(f"=c{kind}", kind.encode(), argument))
        elif argument is None or not argument.numel():
            message.append(struct.pack("=c3q", b"p", 0, 0, 0))
        else:
            address, size = argument.data_ptr(), _extent(argument)
            message += [
                struct.pack("=c3q", b"p", size, argument.itemsize, address % 16),
                ctypes.string_at(address, size),
            ]
            buffers.append((address, size))
    process.stdin.write(b"".join(message))
    process.stdin.flush()
    for address, size in buffers:
        if len(content := process.stdout.read(size)) < size:
            raise RuntimeError(process.stderr.read().decode())
        ctypes.memmove(address, content, size)


def _extent(tensor: torch.Tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
