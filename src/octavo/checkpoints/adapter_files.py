"""Finds a PEFT adapter's files, and reads its tensors."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load as load_safetensors

from octavo.checkpoints.adapter_config import AdapterConfig, read_adapter_config
from octavo.checkpoints.damage import HubError, MissingFileError
from octavo.checkpoints.repository import Repository, is_local_name, open_repository, read_from
from octavo.checkpoints.source import read_json
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError

CONFIG = "adapter_config.json"
# In order of preference.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class MissingAdapterError(CheckpointError):
    """There is no adapter at a path."""


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path

    def stamps(self) -> dict[str, tuple[int, ...]]:
        """For each file that exists, numbers that a write changes. The first is when, in nanoseconds."""
        found: dict[str, tuple[int, ...]] = {}
        for name in (CONFIG, *WEIGHTS):
            try:
                status = (self.folder / name).stat()
            except OSError:
                continue
            found[name] = (status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino)
        return found

    def read_config(self) -> AdapterConfig:
        return read_adapter_config(read_json(self.folder / CONFIG))

    def read_tensors(self) -> dict[str, torch.Tensor]:
        path = self.folder / next((name for name in WEIGHTS if (self.folder / name).is_file()), WEIGHTS[0])
        try:
            # Not mapped: a trainer may cut the file short meanwhile, and that would kill the process.
            data = path.read_bytes()
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        try:
            tensors = load_safetensors(data) if path.suffix == ".safetensors" else _unpickle(data)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"{path} is damaged, or holds more than tensors. Save the adapter again, as safetensors."
            ) from error
        return tensors


def find_adapter(name: str, arguments: EngineArgs) -> AdapterFiles:
    """Downloads it if `name` is a Hugging Face name."""
    if not os.path.exists(os.path.expanduser(name)) and (is_local_name(name) or name.count("/") != 1):
        raise MissingAdapterError("There is no such folder. Give an adapter's folder, or its Hugging Face name.")
    try:
        repository = open_repository(name, arguments, None)
    except (CheckpointError, OSError) as error:
        raise MissingAdapterError(str(error)) from error
    try:
        return read_from(repository, fetch_adapter)
    except (MissingFileError, HubError) as error:
        raise MissingAdapterError(str(error)) from error


def fetch_adapter(repository: Repository) -> AdapterFiles:
    weights = [file for file in WEIGHTS if file in repository.files][:1]
    if CONFIG not in repository.files or not weights:
        lacking = " or ".join(WEIGHTS) if CONFIG in repository.files else CONFIG
        raise MissingFileError(f"It has no {lacking}. Give the folder that PEFT's save_pretrained wrote.")
    return AdapterFiles(repository.fetch([CONFIG, *weights]).absolute())


def _unpickle(data: bytes) -> dict[str, torch.Tensor]:
    # In spite of weights_only, a file can run code before 2.6 (CVE-2025-32434), and corrupt memory before 2.10
    # (CVE-2026-24747).
    if torch.__version__ < "2.10":
        raise CheckpointError(
            f"PyTorch {torch.__version__} cannot read {WEIGHTS[1]} safely. Upgrade it to 2.10, or save as safetensors."
        )
    tensors = dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    if not all(isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()):
        raise TypeError("not a dict of tensors")
    return tensors
