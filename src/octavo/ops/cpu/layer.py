"""A native op as a layer, and its small weights in the forms that the bindings take."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.ops.cpu import _native
from octavo.ops.cpu.tape import Symbol
from octavo.ops.interface import Norm, Value


class NativeLayer:
    """Runs its op at once on buffers, and records it on symbols."""

    def __init__(self, context: _native.Context, op: _native.Op) -> None:
        self._context = context
        self._op = op

    def __call__(self, *inputs: Value) -> Value:
        outputs: Sequence[Value]
        if isinstance(inputs[0], Symbol):
            outputs = inputs[0].recording.append(self._op, inputs)
        else:
            outputs = self._op.run(self._context, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def float_array(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().contiguous().numpy()


def float_list(tensor: torch.Tensor | None) -> list[float]:
    """Flat, and empty for none."""
    return [] if tensor is None else tensor.flatten().tolist()


def native_norm(norm: Norm) -> _native.Norm:
    return _native.Norm(
        float_array(norm.weight), None if norm.bias is None else float_array(norm.bias), norm.epsilon, norm.centers
    )
