import pytest
import torch

from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps


@pytest.fixture(params=_native.usable_instruction_sets())
def cpu(request):
    torch.manual_seed(0)
    # An odd thread count, so that tasks split unevenly.
    return CpuOps(request.param, 3)
