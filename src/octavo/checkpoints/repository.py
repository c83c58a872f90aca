"""Where a model's files are: a folder, or a repository on the Hugging Face Hub."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.logs import logger

# After this long without an answer, a cached model starts without the Hub.
_HUB_TIMEOUT_SECONDS = 10


class Repository(Protocol):
    # Paths inside the repository, with forward slashes.
    files: Sequence[str]

    def fetch(self, files: Sequence[str]) -> Path:
        """Make those files local, and return the folder that holds them."""


def open_repository(name: str, arguments: EngineArgs, revision: str | None) -> Repository:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return Folder(path)
    if path.is_file():
        raise CheckpointError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if not name or path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1:
        raise CheckpointError(f"The folder {name!r} does not exist. Give a model's folder, or its Hugging Face name.")
    return HubRepository(name, revision, arguments.download_dir, arguments.hf_token)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.files: Sequence[str] = _list_files(path)

    def fetch(self, files: Sequence[str]) -> Path:
        return self._path


class HubRepository:
    def __init__(self, name: str, revision: str | None, cache: str | None, token: str | bool | None) -> None:
        from huggingface_hub import HfApi, errors

        self._name, self._revision, self._cache, self._token = name, revision, cache, token
        try:
            self._folder = self._cached_snapshot()
            info = HfApi().model_info(name, revision=revision, token=token, timeout=_HUB_TIMEOUT_SECONDS)
        except errors.HFValidationError as error:
            raise CheckpointError(f"{name!r} is neither a folder nor a Hugging Face name: {error}") from None
        except Exception as error:
            if self._folder is None:
                raise self._explain(error) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("the Hub gave no answer for %s, so its cached files are used", name)
            self.files: Sequence[str] = _list_files(self._folder)
        else:
            self.files = [sibling.rfilename for sibling in info.siblings or ()]
            if self._folder is not None and self._folder.name != info.sha:
                self._folder = None

    def fetch(self, files: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        if self._folder is None or not all((self._folder / name).is_file() for name in files):
            try:
                folder = snapshot_download(
                    self._name,
                    # A snapshot's folder is named after its commit, so all files come from one.
                    revision=self._revision if self._folder is None else self._folder.name,
                    cache_dir=self._cache,
                    token=self._token,
                    allow_patterns=[glob.escape(name) for name in files],
                )
            except Exception as error:
                raise self._explain(error) from error
            self._folder = Path(folder)
        return self._folder

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        root = Path(self._cache or constants.HF_HUB_CACHE).expanduser()
        root /= repo_folder_name(repo_id=self._name, repo_type="model")
        revision = self._revision or constants.DEFAULT_REVISION
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if snapshot.is_dir() else None

    def _explain(self, error: Exception) -> CheckpointError:
        from huggingface_hub import errors

        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            advice = f"it is gated. Ask for access at https://huggingface.co/{self._name}, then run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            advice = f"it has no revision {self._revision!r}"
        elif status in (401, 403, 404):
            advice = (
                "there is no such folder, and the Hub has no such model for you. "
                "Check the spelling; for a private model, run `hf auth login`"
            )
        else:
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            advice = f"{cause.rstrip('.')}. Check the network and the disk, or give a local folder"
        return CheckpointError(f"Cannot get {self._name}: {advice}.")


def _list_files(folder: Path) -> list[str]:
    """Two levels deep, which is as deep as any checkpoint goes."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
