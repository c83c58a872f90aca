"""The tests of the cuda back end run on a GPU if there is one, and else under Triton's interpreter."""

import numpy as np
import pytest
import torch

from octavo.ops.cuda.target import Target
from octavo.ops.hardware import read_environment
from octavo.ops.kernel_choice import triton_obstacle

HAS_GPU = torch.cuda.is_available()


def _find_triton_obstacle():
    machine = read_environment()
    if machine.gpus:
        return triton_obstacle(machine, machine.gpus[0])
    if machine.triton_version is None:
        return "Triton is not installed"
    if machine.triton_version.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        return "Triton 3.6's interpreter needs a NumPy before 2.4"
    return None


# Why Triton's kernels cannot run here, on the GPU or in the interpreter.
TRITON_OBSTACLE = _find_triton_obstacle()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
# The most that a block may use, by compute capability.
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def make_target(dtype=torch.float32, capability=80):
    if not HAS_GPU:
        return Target(torch.device("cpu"), dtype, capability, SHARED_MEMORY[capability], 8)
    gpu = torch.cuda.get_device_properties(0)
    capability = gpu.major * 10 + gpu.minor
    shared_memory = SHARED_MEMORY.get(capability, 99 << 10)
    return Target(torch.device("cuda", 0), dtype, capability, shared_memory, gpu.multi_processor_count)
