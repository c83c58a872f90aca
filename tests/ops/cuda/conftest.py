from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from octavo.executor.worker import Worker
from octavo.ops.cuda.backend import CudaOps
from tests.support.cuda import TRITON_OBSTACLE, make_target
from tests.support.cuda_shim import nvrtc_kernels
from tests.support.simulated_gpus import SimulatedRecorder

if TRITON_OBSTACLE:
    _OF_TRITON = ("triton_*", "adapters", "attention_variants", "backend", "checks", "families")
    collect_ignore_glob = [f"test_{name}.py" for name in _OF_TRITON]


def pytest_collection_modifyitems(items):
    for item in items if TRITON_OBSTACLE else ():
        if item.path.parent == Path(__file__).parent and ("triton" in item.name or "[float8]" in item.name):
            item.add_marker(pytest.mark.skip(reason=TRITON_OBSTACLE))


@pytest.fixture
def target():
    torch.manual_seed(0)
    return make_target()


@pytest.fixture
def nvrtc():
    with nvrtc_kernels():
        yield


@pytest.fixture
def replays(monkeypatch):
    """The rows of each replay's result, from the end of the warm-up on. Without a GPU, graphs are simulated."""
    counts, allocate, new_recorder = [], Worker.allocate, CudaOps._new_recorder

    def count_replays(ops):
        recorder = new_recorder(ops) or SimulatedRecorder()

        def record(run):
            replay, result = recorder.record(run)
            return lambda: (replay(), counts.append(len(result))), result

        return SimpleNamespace(record=record)

    monkeypatch.setattr(CudaOps, "_new_recorder", count_replays)
    monkeypatch.setattr(Worker, "allocate", lambda *arguments: allocate(*arguments) or counts.clear())
    return counts
