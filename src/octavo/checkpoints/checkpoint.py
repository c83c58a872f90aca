"""A model's weights, by their Transformers names and in the in-memory forms."""

from __future__ import annotations

import torch

from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import FloatWeight, Weight

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Old checkpoints store tables that follow from the config.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class Checkpoint:
    def __init__(self, files: TensorFiles, dtype: torch.dtype | None) -> None:
        """Float matrices are converted to `dtype`, or keep their stored type if it is None."""
        self._files = files
        self._dtype = dtype

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._files

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        values = self.tensor(f"{module}.weight", outputs, inputs)
        return FloatWeight(values.to(self._dtype or values.dtype))

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._files.read(name, shape)
        if tensor.dtype not in _FLOAT_TYPES:
            raise self._files.fault(name, f"holds {tensor.dtype}, but the config implies 16- or 32-bit floats")
        return tensor

    def finish(self) -> None:
        """Close the files, and refuse a checkpoint that holds more than the model has read."""
        self._files.close()
        left = sorted(name for name in self._files.unread if not name.endswith(_DERIVED_SUFFIXES))
        if left:
            others = f", nor are {len(left) - 1} others" if len(left) > 1 else ""
            raise self._files.fault(left[0], f"is not part of the model that the config describes{others}")
