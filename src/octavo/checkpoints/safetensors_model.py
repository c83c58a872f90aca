"""A model in the Hugging Face layout: config.json beside safetensors files."""

from __future__ import annotations

import torch

from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.source import read_source
from octavo.checkpoints.tensor_files import TensorFiles, weight_file_names
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Weight

# Old checkpoints store tables that follow from the config.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def find_safetensors_model(arguments: EngineArgs, repository: Repository) -> FoundModel:
    source = read_source(arguments, repository)
    if source.config.get("quantization_config"):
        raise CheckpointError(f"{source.name} is quantised. Give a checkpoint of 16- or 32-bit floats.")
    names = weight_file_names(source, repository)

    def open_checkpoint() -> Checkpoint:
        folder = repository.fetch(names)
        return SafetensorsCheckpoint(TensorFiles([folder / name for name in names]))

    return FoundModel(source, None, frozenset(), open_checkpoint)


class SafetensorsCheckpoint:
    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self.stored_bytes = files.stored_bytes

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._files

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        return FloatWeight(self.tensor(f"{module}.weight", outputs, inputs))

    def has_tensor(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._files.read(name, shape)
        if tensor.dtype not in FLOAT_TYPES:
            raise self._files.fault(name, f"holds {tensor.dtype}, but the config implies 16- or 32-bit floats")
        return tensor

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def finish(self) -> None:
        self._files.close()
        left = sorted(name for name in self._files.unread if not name.endswith(_DERIVED_SUFFIXES))
        if left:
            others = f", nor are {len(left) - 1} others" if len(left) > 1 else ""
            raise self._files.fault(left[0], f"is not part of the model that the config describes{others}")
