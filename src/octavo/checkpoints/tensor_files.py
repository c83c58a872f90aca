"""Reads named tensors from one safetensors file or several."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from octavo.checkpoints.damage import MissingFileError, download_again
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.source import read_json
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
# A mapped file's pages count as ours until it is closed, so it is opened afresh after this many bytes.
_BYTES_PER_MAPPING = 128 << 20
# The format's own limit.
_LARGEST_HEADER = 100_000_000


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
    with repository.open(name, 0, 8) as file:
        header_size = int.from_bytes(file.read(8), "little")
    try:
        if not 0 < header_size <= _LARGEST_HEADER:
            raise ValueError(f"a header of {header_size:,} bytes")
        with repository.open(name, 8, header_size) as file:
            header = json.loads(file.read(header_size))
        spans = {key: range(*entry["data_offsets"]) for key, entry in header.items() if key != "__metadata__"}
        return 8 + header_size + sum(len(span) for key, span in spans.items() if not key.startswith(left_out))
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        label = repository.label(name)
        raise CheckpointError(f"{label} is damaged or cut off ({error}). {download_again(label)}") from None


class TensorFiles:
    """Keeps track of what was read, so that a tensor which the model does not know is an error."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            for name in _open(path).keys():  # noqa: SIM118 (not a dict)
                if self._paths.setdefault(name, path) != path:
                    raise CheckpointError(f"The tensor {name} is in both {self._paths[name]} and {path}.")
        self.stored_bytes = sum(path.stat().st_size for path in paths)
        self._folder = paths[0].parent
        self._unread = set(self._paths)
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    @property
    def unread(self) -> Collection[str]:
        return self._unread

    def holds_codes(self, name: str) -> bool:
        """Whether there is such a tensor, of another type than the floats of 16 bits or more."""
        return name in self and self._file(name).get_slice(name).get_dtype() not in ("F16", "BF16", "F32", "F64")

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] | None = None
    ) -> torch.Tensor:
        """The tensor may lie in the mapped file. Whoever keeps it must copy it."""
        tensor = self.load(name)
        if shape is not None and tuple(tensor.shape) != tuple(shape):
            raise self.wrong_shape(name, tensor.shape, shape)
        if dtypes is not None and tensor.dtype not in dtypes:
            raise self.fault(name, f"holds {tensor.dtype}, but the config implies {' or '.join(map(str, dtypes))}")
        return tensor

    def load(self, name: str, index: int | None = None) -> torch.Tensor:
        """The whole tensor, or one entry of its first dimension."""
        if name not in self._paths:
            raise CheckpointError(
                f"The weights in {self._folder} lack the tensor {name}. Check that config.json belongs to them."
            )
        if self._mapped_bytes > _BYTES_PER_MAPPING:
            self.close()
        tensor: torch.Tensor = self._file(name).get_tensor(name)
        if index is None or tensor.shape[:1] == (index + 1,):
            self._unread.discard(name)
        if index is not None:
            if tensor.shape[:1] <= (index,):
                raise self.fault(name, f"has the shape {list(tensor.shape)}, but the config implies more experts")
            tensor = tensor[index]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def shape(self, name: str) -> list[int]:
        return list(self._file(name).get_slice(name).get_shape())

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

    def close(self) -> None:
        self._open_files.clear()
        self._mapped_bytes = 0

    def _file(self, name: str) -> Any:
        path = self._paths[name]
        if path not in self._open_files:
            self._open_files[path] = _open(path)
        return self._open_files[path]


def _open(path: Path) -> Any:
    try:
        return safe_open(str(path), framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is damaged or cut off ({error}). {download_again(path)}") from None
