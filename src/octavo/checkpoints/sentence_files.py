"""The files in which sentence-transformers says what follows a model's last layer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from octavo.checkpoints.damage import download_again
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.source import read_json
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.errors import CheckpointError
from octavo.weights.forms import FLOAT_TYPES

_MODULES = "modules.json"
_PACKAGE = "sentence_transformers."


@dataclass(frozen=True)
class SentenceModule:
    # The bare name of one of the library's classes, such as "Pooling". Any other class keeps its whole path.
    kind: str
    # Inside the repository.
    folder: str

    @property
    def config_file(self) -> str:
        return f"{self.folder}/config.json"

    @property
    def weight_file(self) -> str:
        return f"{self.folder}/model.safetensors"


class SentenceFiles:
    """Nothing is fetched before it is asked for, and only what the repository lists."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    @cached_property
    def modules(self) -> Sequence[SentenceModule]:
        if _MODULES not in self._repository.files:
            return ()
        path = self._repository.fetch([_MODULES]) / _MODULES
        try:
            entries = [(entry["type"], entry["path"].strip("/")) for entry in json.loads(path.read_bytes())]
            return [
                SentenceModule(kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind, folder)
                for kind, folder in entries
            ]
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"{path} must list modules, each with a type and a path ({error}). {download_again(path)}"
            ) from None

    def settings(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(self._repository.fetch([file]) / file) if file in self._repository.files else {}

    def require(self, file: str) -> None:
        if file not in self._repository.files:
            raise CheckpointError(
                f"{_MODULES} calls for {self._repository.label(file)}, which is missing. Download the model again, "
                "or save it with sentence-transformers, with its weights as safetensors."
            )

    def fetch_weights(self) -> None:
        self._repository.fetch([module.weight_file for module in self.modules if module.kind == "Dense"])

    def read_dense(
        self, module: SentenceModule, outputs: int, inputs: int, has_bias: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        files = TensorFiles([self._repository.fetch([module.weight_file]) / module.weight_file])
        weight = files.read("linear.weight", (outputs, inputs), FLOAT_TYPES)
        bias = files.read("linear.bias", (outputs,), FLOAT_TYPES) if has_bias else None
        if files.unread:
            raise files.fault(min(files.unread), "is not part of the module that its config describes")
        return weight, bias
