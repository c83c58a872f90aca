import sys

import pytest
import torch

from octavo.ops.cuda.backend import CudaOps
from tests.support.cuda import make_target

_WAITING_METHODS = ("item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__")


def _forbidden(method):
    """The code that stands in for a GPU's kernels may call it."""

    def call(*arguments, **options):
        assert not sys._getframe(1).f_globals["__name__"].startswith("octavo."), "a graph waited for the device"
        return method(*arguments, **options)

    return call


@pytest.fixture
def target():
    torch.manual_seed(0)
    return make_target()


@pytest.fixture
def replays(monkeypatch):
    """Without a GPU, a graph is its function run again over the same buffers, with no help from the new batch.

    Gives the rows of each replay's result. As on a GPU, recording runs nothing, and a graph cannot wait for the host.
    """
    counts = []

    class Recorder:
        def record(self, run):
            result = torch.empty(0)

            def replay():
                with monkeypatch.context() as patch:
                    for name in _WAITING_METHODS:
                        patch.setattr(torch.Tensor, name, _forbidden(getattr(torch.Tensor, name)))
                    result.data = run()
                counts.append(len(result))

            return replay, result

    monkeypatch.setattr(CudaOps, "_new_recorder", lambda ops: Recorder())
    return counts
