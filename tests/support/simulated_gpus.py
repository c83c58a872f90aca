"""Engines that take this machine for another. Their kernels run on its GPU if it has one, and else on the CPU."""

import os
import pickle
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

from octavo.executor.distributed import groups, processes
from octavo.ops.cuda.backend import CudaOps
from octavo.ops.hardware import read_environment
from octavo.ops.kernel_choice import triton_obstacle
from tests.support.cuda import HAS_GPU, TRITON_OBSTACLE
from tests.support.cuda_shim import nvrtc_kernels

_MACHINE_VARIABLE = "OCTAVO_TEST_MACHINE"
_WAITING_METHODS = ("item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__")


class SimulatedRecorder:
    """A graph is its function run again over the same buffers, with no help from the new batch.

    As on a GPU, recording runs nothing, and a graph cannot wait for the host.
    """

    def __init__(self):
        # The rows of each replay's result.
        self.replays = []

    def record(self, run):
        result = torch.empty(0)

        def replay():
            with pytest.MonkeyPatch.context() as patch:
                for name in _WAITING_METHODS:
                    patch.setattr(torch.Tensor, name, _forbidden(getattr(torch.Tensor, name)))
                result.data = run()
            self.replays.append(len(result))

        return replay, result


def _forbidden(method):
    """The code that stands in for a GPU's kernels may call it."""

    def call(*arguments, **options):
        assert not sys._getframe(1).f_globals["__name__"].startswith("octavo."), "a graph waited for the device"
        return method(*arguments, **options)

    return call


@contextmanager
def simulating(environment):
    """Ranks share the one device, and reach each other through gloo."""
    _require_as_much(environment)
    device, join, gather = torch.device("cuda:0" if HAS_GPU else "cpu"), groups.join, groups.Group._gather
    with pytest.MonkeyPatch.context() as patch, nvrtc_kernels() if environment.bindings_version else nullcontext():
        for module in ("ops.hardware", "executor.loading.plan"):
            patch.setattr(f"octavo.{module}.read_environment", lambda: environment)
        for module in ("ops.selection", "executor.distributed.rank"):
            patch.setattr(f"octavo.{module}.device_of", lambda choice: device)
        patch.setenv(_MACHINE_VARIABLE, pickle.dumps(environment).hex())
        patch.setattr(processes.Processes.__init__, "__defaults__", ("tests.support.simulated_rank",))
        patch.setattr(groups, "join", lambda rendezvous, rank, device: join(rendezvous, rank, torch.device("cpu")))
        patch.setattr(groups.Group, "_gather", lambda group, table: gather(group, table.cpu()).to(device))
        if not HAS_GPU:
            patch.setattr(CudaOps, "_new_recorder", lambda ops: SimulatedRecorder())
        yield


def simulating_as_the_driver_does():
    return simulating(pickle.loads(bytes.fromhex(os.environ[_MACHINE_VARIABLE])))


def _require_as_much(simulated):
    real = read_environment()
    for gpu in simulated.gpus:
        if any(
            gpu.capability > max(75, own.capability) or gpu.shared_memory > own.shared_memory for own in real.gpus[:1]
        ):
            pytest.skip(f"needs a GPU that can do all that the {gpu.name} can")
        if not triton_obstacle(simulated, gpu) and TRITON_OBSTACLE:
            pytest.skip(TRITON_OBSTACLE)
