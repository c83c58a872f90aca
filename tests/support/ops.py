"""Runs one piece of a forward pass on any back end."""

import numpy as np
import torch

from octavo.ops.reference.backend import ReferenceOps


def run(ops, build, *inputs):
    """`build(ops)` makes a function over values. Tensors go in as tables, and lists as integers."""
    values = [ops.from_tensor(x) if isinstance(x, torch.Tensor) else np.array(x, np.int32) for x in inputs]
    return ops.to_tensor(ops.program(build(ops), len(inputs))(*values))


def assert_matches_reference(ops, build, *inputs, tolerance=1e-5):
    expected = run(ReferenceOps(), build, *inputs)
    torch.testing.assert_close(run(ops, build, *inputs), expected, atol=tolerance, rtol=tolerance)
