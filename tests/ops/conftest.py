import pytest
import torch

from octavo.ops.hardware import read_environment


@pytest.fixture(params=read_environment().instruction_sets)
def cpu(request):
    # The tests of the cuda back end run without the CPU's kernels too.
    from octavo.ops.cpu.backend import CpuOps

    torch.manual_seed(0)
    # An odd thread count, so that tasks split unevenly.
    return CpuOps(request.param, 3)
