"""Joins a GGUF model to its vision tower, which llama.cpp's converter puts into a second file, the mmproj."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.damage import HubError
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import Metadata
from octavo.checkpoints.gguf.naming import all_parts, names_no_model, projector_files, projector_name
from octavo.checkpoints.gguf.projector_keys import PROJECTOR_TYPES, Projector, read_projector, read_projector_type
from octavo.checkpoints.part import ALL
from octavo.checkpoints.processor_files import PROJECTOR_KEY, tower_family
from octavo.checkpoints.repository import Folder, Repository
from octavo.common.logs import logger
from octavo.errors import CheckpointError
from octavo.weights.forms import FloatWeight, Weight

_AUDIO_PREFIXES = ("a.", "mm.a.")
# After a module's name. The last is the second frame of Qwen's patches.
_TENSOR_ENDINGS = (".weight", ".bias", ".weight.1")
_UNEXPECTED = "is not part of the vision tower that the file describes"


def add_projector(model: FoundModel, repository: Repository, file_name: str) -> FoundModel:
    """With no mmproj file that fits, the model stays as it is and runs as text."""
    config = model.source.config
    if tower_family(config) not in PROJECTOR_TYPES:
        return model
    try:
        candidates = projector_files(repository.files, file_name)
    except CheckpointError:
        # The folder may not be listed.
        return model
    for name in candidates:
        try:
            files, metadata = GgufFiles.open(repository, [name])
            _require_same_kind(metadata, config)
            if isinstance(repository, Folder) and names_no_model(name):
                _require_same_name(metadata, GgufFiles.open(repository, all_parts(file_name))[1], file_name)
            files.leave_out(_AUDIO_PREFIXES)
            files.check_types()
            projector = read_projector(metadata, files, config)
            _require_known_tensors(files, projector)
            return _join(model, files, projector)
        except HubError as error:
            # It may be gone by the next attempt, and every rank must find the same model.
            raise HubError(f"{error} To run without {name}, pass --language-model-only.", error.cause) from error
        except CheckpointError as error:
            logger.warning("leaving out %s: %s", name, error)
    return model


def _require_same_kind(metadata: Metadata, config: Mapping[str, Any]) -> None:
    family, kind = tower_family(config), read_projector_type(metadata)
    width = metadata.find("clip.vision.projection_dim", int)
    is_deep = any(metadata.get_list("clip.vision.is_deepstack_layers", bool, []))
    if kind not in PROJECTOR_TYPES[family]:
        problem = f"its projector is {kind}, and {family} needs {' or '.join(PROJECTOR_TYPES[family])}"
    elif width != config["hidden_size"]:
        problem = f"its output is {width} wide, and the model is {config['hidden_size']}"
    elif is_deep != family.startswith("qwen3_vl"):
        problem = f"it has {'' if is_deep else 'no '}deepstack layers, unlike {family}"
    else:
        return
    raise CheckpointError(f"It belongs to another model: {problem}.")


def _require_same_name(projector: Metadata, model: Metadata, file_name: str) -> None:
    """Models of one size, such as Qwen3.5's and Qwen3.6's, are published with mmproj files of one name."""
    names = [own.find("general.name", str) or "" for own in (projector, model)]
    shorter, longer = sorted((re.sub(r"[\W_]", "", name).lower() for name in names), key=len)
    if shorter not in longer:
        raise CheckpointError(
            f"It was made from {names[0]!r}, and the model from {names[1]!r}. If they belong together, "
            f"rename it to {projector_name(file_name)}."
        )


def _require_known_tensors(files: GgufFiles, projector: Projector) -> None:
    known = set(projector.names.values())
    for name in files.tensors:
        if name not in known and not any(name.removesuffix(end) in known for end in _TENSOR_ENDINGS):
            raise files.fault(name, _UNEXPECTED)


def _join(model: FoundModel, files: GgufFiles, projector: Projector) -> FoundModel:
    model_type = projector.model_type or model.source.config["model_type"]
    summary = {"file": files.label, "model_type": model_type, "image_processor": projector.processor}
    config = {**model.source.config, **projector.config, PROJECTOR_KEY: summary}

    def measure_weights(left_out: tuple[str, ...]) -> int:
        is_read = not next(iter(projector.names)).startswith(left_out)
        return model.measure_weights(left_out) + files.packed_bytes * is_read

    return replace(
        model,
        source=replace(model.source, config=config),
        open_checkpoint=lambda: ProjectedCheckpoint(model.open_checkpoint(), files, projector),
        measure_weights=measure_weights,
    )


class ProjectedCheckpoint:
    """The mmproj file is downloaded when its first tensor is read."""

    def __init__(self, text: Checkpoint, files: GgufFiles, projector: Projector) -> None:
        self.text, self._files, self._projector = text, files, projector
        self._is_local = False
        self._unread = set(files.tensors)
        self.stored_bytes = text.stored_bytes + files.packed_bytes

    @property
    def files(self) -> GgufFiles:
        if not self._is_local:
            self._files, self._is_local = self._files.download(), True
        return self._files

    def has_matrix(self, module: str) -> bool:
        return module in self._projector.names or self.text.has_matrix(module)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        transposed: bool = False,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Weight:
        name = f"{module}.weight"
        if (stored := self._locate(name)) is None:
            return self.text.matrix(module, outputs, inputs, transposed=transposed, rows=rows, columns=columns)
        if name in self._projector.restorers:
            return FloatWeight(self.tensor(name, outputs, inputs)[rows, columns])
        return self._read(stored, (outputs, inputs), rows, columns)

    def has_tensor(self, name: str) -> bool:
        return self._locate(name) in self._files.tensors or self.text.has_tensor(name)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if (stored := self._locate(name)) is None:
            return self.text.tensor(name, *shape)
        restore = self._projector.restorers.get(name)
        return self._read_floats(stored, *shape) if restore is None else restore(self._read_floats, shape)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return self.text.cache_scales(attention)

    def ignore(self, prefix: str) -> None:
        self.text.ignore(prefix)
        if next(iter(self._projector.names)).startswith(prefix):
            self._unread.clear()

    def finish(self) -> None:
        self.text.finish()
        # A model that runs as text has read none.
        if self._is_local and self._unread:
            raise self._files.fault(min(self._unread), _UNEXPECTED)

    def _locate(self, name: str) -> str | None:
        names, (module, _, suffix) = self._projector.names, name.rpartition(".")
        return f"{names[module]}.{suffix}" if module in names else names.get(name)

    def _read_floats(self, name: str, *shape: int) -> torch.Tensor:
        weight = self._read(name, shape or (1,))
        return (weight.values if isinstance(weight, FloatWeight) else weight.dequantize()).reshape(shape)

    def _read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        files = self.files
        if name not in files.tensors:
            raise files.fault(name, "is missing")
        if (found := files.tensors[name].shape) != shape:
            raise files.fault(name, f"has the shape {list(found)}, but the file's keys imply {list(shape)}")
        self._unread.discard(name)
        return files.read(name, None, rows, columns)
