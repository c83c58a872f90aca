"""Reads one expert's projection from a checkpoint that has a tensor for all of a layer's experts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from octavo.checkpoints.part import Part, shifted
from octavo.checkpoints.safetensors_header import Location
from octavo.checkpoints.schemes.scheme import Scheme
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.errors import CheckpointError
from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Weight
from octavo.weights.stored import StoredWeight

_MODULE = re.compile(r"(.+)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
# The half of the first stack that holds a projection. The down projections are the second stack.
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
# In Transformers 5, and in Granite's checkpoints.
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
# After a stack's name: floats or 8-bit codes, gpt-oss's MXFP4, and compressed-tensors' packed codes.
_ENDINGS = ("", "_blocks", "_packed")


class _ExpertFiles(TensorFiles):
    """Shows one expert's slice of a stack, and of the tensors that belong to it, as a plain module."""

    def __init__(self, files: TensorFiles, stack: str, index: int, *, transposes: bool) -> None:
        self._files, self._stack, self._index, self._transposes = files, stack, index, transposes

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._files

    def holds_codes(self, name: str) -> bool:
        return self._files.holds_codes(self._stored(name))

    def load(self, name: str, index: int | None = None) -> torch.Tensor:
        stored = self._stored(name)
        # These two may be given once, for the whole stack.
        if name.endswith(".weight_shape") and self._files.shape(stored) == [3]:
            return self._files.load(stored)[1:]
        if name.endswith("_global_scale") and stored in self._files and self._files.shape(stored) in ([], [1]):
            return self._files.load(stored)
        tensor = self._files.load(stored, self._index)
        return tensor.T if self._transposes and tensor.ndim == 2 else tensor

    def locate(self, name: str, index: int | None = None) -> Location:
        return self._files.locate(self._stored(name), self._index)

    def float_matrix(self, name: str, part: Part) -> Weight:
        if not self._transposes:
            return super().float_matrix(name, part)
        return FloatWeight(self.read(name, (part.outputs, part.inputs), FLOAT_TYPES)[part.rows, part.columns])

    def wrong_shape(self, name: str, found: Sequence[int], expected: Sequence[int]) -> CheckpointError:
        return self.fault(name, f"has experts of the shape {list(found)}, but the config implies {list(expected)}")

    def fault(self, name: str, problem: str) -> CheckpointError:
        return self._files.fault(self._stored(name), problem)

    def damaged(self, name: str, problem: str) -> CheckpointError:
        return self._files.damaged(self._stored(name), problem)

    def _stored(self, name: str) -> str:
        """A stack is no module, so `.weight` falls away, and `.weight_scale` or `.bias` is joined by an underscore."""
        return self._stack + name.removeprefix(self._stack).removeprefix(".weight").replace(".", "_")


@dataclass(frozen=True)
class StackedExpert:
    files: TensorFiles
    stack: str
    # Which of the stack's two projections this is. None if it has only one.
    half: int | None
    is_interleaved: bool

    def matrix(self, scheme: Scheme | None, part: Part) -> Weight:
        if self.half is None:
            return self._read(scheme, part)
        if not self.is_interleaved:
            rows = shifted(part.rows, self.half * part.outputs)
            return self._read(scheme, Part(2 * part.outputs, part.inputs, rows, part.columns))
        rows = slice(2 * part.rows.start, 2 * part.rows.stop)
        both = self._read(scheme, Part(2 * part.outputs, part.inputs, rows, part.columns))
        return both.select_rows(slice(self.half, None, 2))

    def bias(self, outputs: int) -> torch.Tensor:
        name = f"{self.stack}.bias"
        if self.half is None:
            return self.files.read(name, [outputs], FLOAT_TYPES)
        both = self.files.read(name, [2 * outputs], FLOAT_TYPES)
        return both[self.half :: 2].contiguous() if self.is_interleaved else both.chunk(2)[self.half]

    def _read(self, scheme: Scheme | None, part: Part) -> Weight:
        if scheme is not None and scheme.is_quantized(self.files, self.stack):
            weight = scheme.read(self.files, self.stack, part)
        else:
            weight = self.files.float_matrix(f"{self.stack}.weight", part)
        if isinstance(weight, StoredWeight):
            return weight
        return weight.map_tensors(lambda tensor: tensor if tensor.stride(-1) == 1 else tensor.contiguous())


def find_stacked_expert(files: TensorFiles, module: str, *, interleaves_gates: bool) -> StackedExpert | None:
    """`module` is the name that the projection has in a checkpoint with a module for each expert."""
    if (match := _MODULE.fullmatch(module)) is None:
        return None
    parent, index, projection = match.groups()
    for names in _STACKS:
        first, second = (f"{parent}.{name}" for name in names)
        if any(first + ending in files for ending in _ENDINGS):
            half = _HALVES.get(projection)
            stack = second if half is None else first
            own = _ExpertFiles(files, stack, int(index), transposes=_are_transposed(files, first, second))
            return StackedExpert(own, stack, half, interleaves_gates)
    return None


def _are_transposed(files: TensorFiles, gate_up: str, down: str) -> bool:
    """One stack may be square, but the pair tells: [hidden, 2 * width] and [width, hidden] fit no other layout."""
    if gate_up not in files or down not in files:
        return False
    first, second = files.shape(gate_up), files.shape(down)
    return len(second) == 3 and first[1:] == [second[2], 2 * second[1]]
