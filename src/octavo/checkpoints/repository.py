"""Where a model's files are: a folder, or a repository on the Hugging Face Hub."""

from __future__ import annotations

import glob
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.logs import logger

# After this long without an answer, a cached model starts without the Hub.
_HUB_TIMEOUT_SECONDS = 10


class Repository(Protocol):
    @property
    def files(self) -> Sequence[str]:
        """Paths inside the repository, with forward slashes."""

    @property
    def folder(self) -> Path:
        """Where the files are, or will be once they are fetched."""

    def label(self, file: str) -> str:
        """What to call a file in a message."""

    def open(self, file: str, start: int, size: int) -> AbstractContextManager[io.BufferedIOBase]:
        """A stream that begins with those bytes of a file. No others are downloaded."""

    def fetch(self, files: Sequence[str]) -> Path:
        """Make those files local, and return the folder that holds them."""


def open_repository(name: str, arguments: EngineArgs, revision: str | None) -> Repository:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return Folder(path)
    if path.is_file():
        raise CheckpointError(f"{name} is a file. Give the folder that holds it.")
    if not name or is_local_name(name) or name.count("/") > 1:
        raise CheckpointError(f"The folder {name!r} does not exist. Give a model's folder, or its Hugging Face name.")
    return HubRepository(name, revision, arguments.download_dir, arguments.hf_token)


def is_local_name(name: str) -> bool:
    return os.path.isabs(name) or name.startswith((".", "~"))


class Folder:
    def __init__(self, path: Path) -> None:
        self.folder = path

    @cached_property
    def files(self) -> Sequence[str]:
        return _list_files(self.folder)

    def label(self, file: str) -> str:
        return str(self.folder / file)

    @contextmanager
    def open(self, file: str, start: int, size: int) -> Iterator[io.BufferedIOBase]:
        try:
            with (self.folder / file).open("rb") as stream:
                stream.seek(min(start, os.fstat(stream.fileno()).st_size))
                yield stream
        except OSError as error:
            raise CheckpointError(
                f"Cannot read {self.label(file)}: {error.strerror}. Check the file, or download it again."
            ) from None

    def fetch(self, files: Sequence[str]) -> Path:
        return self.folder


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
            self._commit = self._folder.name
        else:
            self.files = [sibling.rfilename for sibling in info.siblings or ()]
            self._commit = str(info.sha)
            if self._folder is not None and self._folder.name != info.sha:
                self._folder = None

    @property
    def folder(self) -> Path:
        return self._folder or self._cache_root() / "snapshots" / self._commit

    def label(self, file: str) -> str:
        return str(self.folder / file) if (self.folder / file).is_file() else f"{self._name}/{file}"

    def open(self, file: str, start: int, size: int) -> AbstractContextManager[io.BufferedIOBase]:
        if (self.folder / file).is_file():
            return Folder(self.folder).open(file, start, size)
        if file not in self.files:
            raise CheckpointError(f"Cannot get {self._name}: it lacks {file}.")
        try:
            return nullcontext(io.BytesIO(self._download_range(file, start, size)))
        except Exception as error:
            raise self._explain(error) from error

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

    def _download_range(self, file: str, start: int, size: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self._name, file, revision=self._commit)
        headers = build_hf_headers(token=self._token)
        headers |= {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        timeout, data = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for piece in response.iter_bytes():
                data += piece[skipped:]
                skipped = max(0, skipped - len(piece))
                if len(data) >= size:
                    break
        return bytes(data[:size])

    def _cache_root(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        root = Path(self._cache or constants.HF_HUB_CACHE).expanduser()
        return root / repo_folder_name(repo_id=self._name, repo_type="model")

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import constants

        root, revision = self._cache_root(), self._revision or constants.DEFAULT_REVISION
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text("utf-8").strip() if reference.is_file() else revision)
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
