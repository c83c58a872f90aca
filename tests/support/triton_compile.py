"""Compiles Triton kernels for a GPU that need not be there."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]


class Compiled(NamedTuple):
    name: str
    shared_bytes: int


def compile_launches(function, capability):
    """Calls "module:function" with the capability, and returns a `Compiled` for each launch that it made.

    Each launch is compiled with its real arguments, and is not run. That takes another process, since Triton
    decides whether to interpret as a kernel is defined. The process sees no GPU, so `make_target` gives the CPU.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", __name__, function, str(capability)],
        cwd=_ROOT,
        env={**environment, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{function} does not compile for sm_{capability}:\n{process.stderr[-6000:]}")
    return [Compiled(*launch) for launch in json.loads(process.stdout.splitlines()[-1])]


def compile_instead_of_running(capability):
    """Changes Triton for the rest of this process. The list that is returned gains a kernel at each launch."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    class AbsentCard:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device=None):
            return 0

    kernels, run = [], JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))
        return kernels[-1]

    driver.set_active(AbsentCard())
    JITFunction.run = compile_only
    return kernels


def _main(function, capability):
    kernels = compile_instead_of_running(capability)
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(capability)
    print("\n" + json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
