"""Reads named tensors from one safetensors file or several."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from octavo.checkpoints.damage import MissingFileError, download_again
from octavo.checkpoints.part import Part
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.safetensors_header import Location, explaining_damage, locate_tensors, read_entries
from octavo.checkpoints.source import read_json
from octavo.checkpoints.weight_file import WeightFile
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.weights.forms import FLOAT_TYPES, FloatWeight, Weight
from octavo.weights.stored import StoredFloats

_INDEX = "model.safetensors.index.json"


def weight_file_names(source: ModelSource, repository: Repository) -> list[str]:
    """Only the files that the model needs: a repository may hold the same weights in several forms."""
    if "model.safetensors" in repository.files:
        return ["model.safetensors"]
    if _INDEX in repository.files:
        index = source.folder / _INDEX
        shards = read_json(index).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise CheckpointError(f"{index} is damaged: it has no weight_map. {download_again(index)}")
        names = sorted(set(map(str, shards.values())))
        for name in names:
            if name not in repository.files:
                raise MissingFileError(f"{source.name} lacks {name}, which {_INDEX} names. Download it again.")
    else:
        names = [name for name in repository.files if name.endswith(".safetensors") and "/" not in name]
        own_layout = [name for name in names if name.startswith("consolidated")]
        names = [name for name in names if name not in ("adapter_model.safetensors", *own_layout)]
        if own_layout and not names:
            raise MissingFileError(
                f"{source.name} has only Mistral's own layout ({own_layout[0]}). "
                "Give the model in the Hugging Face layout, or a GGUF file."
            )
    if not names:
        raise MissingFileError(
            f"{source.name} has no safetensors weights. Other formats can run code when they are read; "
            "convert them with Transformers' save_pretrained."
        )
    return names


def measure_file(repository: Repository, name: str, left_out: tuple[str, ...] = ()) -> int:
    """The size that a file's header gives it, less the tensors with those prefixes. Nothing else is downloaded."""

    def read(start: int, size: int) -> bytes:
        with repository.open(name, start, size) as file:
            return file.read(size)

    with explaining_damage(repository.label(name)):
        data_start, entries = read_entries(read)
        spans = {key: range(*entry["data_offsets"]) for key, entry in entries.items()}
        return data_start + sum(len(span) for key, span in spans.items() if not key.startswith(left_out))


class TensorFiles:
    """Keeps track of what was read, so that a tensor which the model does not know is an error."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._locations: dict[str, Location] = {}
        self._paths: dict[str, Path] = {}
        files = [WeightFile(path) for path in paths]
        for file in files:
            for name, location in locate_tensors(file).items():
                if name in self._paths:
                    raise CheckpointError(f"The tensor {name} is in both {self._paths[name]} and {file.path}.")
                self._locations[name], self._paths[name] = location, file.path
        self.stored_bytes = sum(file.size for file in files)
        self._folder = paths[0].parent
        self._unread = set(self._paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    @property
    def unread(self) -> Collection[str]:
        return self._unread

    def holds_codes(self, name: str) -> bool:
        """Whether there is such a tensor, of another type than the floats of 16 bits or more."""
        return name in self and self._locations[name].type_name not in ("F16", "BF16", "F32", "F64")

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] | None = None
    ) -> torch.Tensor:
        tensor = self.load(name)
        self._check(name, tensor, shape, dtypes)
        return tensor

    def float_matrix(self, name: str, part: Part) -> Weight:
        """It stays in the file until it is used."""
        location = self.locate(name)
        self._check(name, location, (part.outputs, part.inputs), FLOAT_TYPES)
        assert location.dtype is not None
        return StoredFloats.of(
            location.dtype,
            location.piece(part.rows.start, part.columns.start * location.dtype.itemsize),
            part.height,
            part.width,
            lambda: FloatWeight(location.rows(part.rows).read()[:, part.columns]),
        )

    def load(self, name: str, index: int | None = None) -> torch.Tensor:
        return self.locate(name, index).read()

    def locate(self, name: str, index: int | None = None) -> Location:
        """The whole tensor, or one entry of its first dimension. It then counts as read."""
        if (location := self._locations.get(name)) is None:
            raise CheckpointError(
                f"The weights in {self._folder} lack the tensor {name}. Check that config.json belongs to them."
            )
        if location.dtype is None:
            raise self.fault(name, f"has the type {location.type_name}, which Octavo cannot read")
        if index is None or location.shape[:1] == (index + 1,):
            self._unread.discard(name)
        if index is not None and location.shape[:1] <= (index,):
            raise self.fault(name, f"has the shape {list(location.shape)}, but the config implies more experts")
        return location if index is None else location.entry(index)

    def shape(self, name: str) -> list[int]:
        return list(self._locations[name].shape)

    def wrong_shape(self, name: str, found: Sequence[int], expected: Sequence[int]) -> CheckpointError:
        return self.fault(name, f"has the shape {list(found)}, but the config implies {list(expected)}")

    def fault(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"In {self._paths.get(name, self._folder)}, the tensor {name} {problem}. "
            "Check that config.json belongs to these weights."
        )

    def damaged(self, name: str, problem: str) -> CheckpointError:
        path = self._paths[name]
        return CheckpointError(f"{path} is damaged: the tensor {name} {problem}. {download_again(path)}")

    def _check(
        self,
        name: str,
        found: torch.Tensor | Location,
        shape: Sequence[int] | None,
        dtypes: Collection[torch.dtype] | None,
    ) -> None:
        if shape is not None and tuple(found.shape) != tuple(shape):
            raise self.wrong_shape(name, found.shape, shape)
        if dtypes is not None and found.dtype not in dtypes:
            raise self.fault(name, f"holds {found.dtype}, but the config implies {' or '.join(map(str, dtypes))}")
