"""Shared by the tests of the Triton products, norms and experts."""

import pytest
import torch

from octavo.ops.interface import Projection

# As a share of the largest result: a few roundings to that type. The interpreter rounds bfloat16 towards zero.
TOLERANCES = {torch.float32: 3e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.6e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def on_device(target, projection):
    return Projection(projection.matrix.map_tensors(lambda tensor: tensor.to(target.device)), projection.bias)


def random_table(target, rows, width):
    return torch.randn(rows, width).to(target.device, target.dtype)


def assert_close(target, result, expected, layers=1):
    assert (result.dtype, result.device) == (target.dtype, target.device)
    limit = layers * TOLERANCES[target.dtype] * expected.abs().max().item()
    torch.testing.assert_close(result.float().cpu(), expected, atol=limit, rtol=0)
