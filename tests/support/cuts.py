"""What every cut of a weight must satisfy, whoever made it."""

import torch

from octavo.ops.interface import Projection
from octavo.weights.forms import TableWeight
from tests.support.ops import run


def held_bytes(weight):
    """What a back end keeps of it."""
    sizes = []
    weight.map_tensors(lambda tensor: sizes.append(tensor.nbytes if tensor.ndim == 2 else 0) or tensor)
    return sum(sizes)


def assert_holds(cpu, weight, expected, tolerance=0):
    """It has those values, and the native kernels multiply by them."""
    torch.testing.assert_close(weight.dequantize(), expected, atol=tolerance, rtol=0)
    # Rounding to int8 does not change signs, wherever its runs lie.
    inputs = torch.randn(3, expected.shape[1]).sign()
    product = run(cpu, lambda ops: ops.linear([Projection(ops.matrix(weight))]), inputs)
    if isinstance(weight, TableWeight):
        # The kernels round a table, so this is the matrix as they see it.
        seen = run(cpu, lambda ops: ops.embedding(ops.matrix(weight)), list(range(len(expected))))
        assert (seen - expected).abs().max() <= 0.005 * _largest_sum(weight)
        expected = seen
    torch.testing.assert_close(product, inputs @ expected.T, atol=1e-5 * float(expected.abs().sum(1).max()), rtol=0)


def _largest_sum(weight):
    """A bound on the scales that one input meets."""
    order = weight.input_order
    copies = 1 if order is None else int(order[order >= 0].bincount(minlength=1).max())
    return copies * weight.scales[0].values.abs().max()
