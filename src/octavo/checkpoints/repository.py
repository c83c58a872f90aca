"""Where a model's files are: a folder, or a repository on the Hugging Face Hub."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeVar

from octavo.checkpoints.damage import HubError, MissingFileError
from octavo.checkpoints.folder import Folder
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError

__all__ = ["Folder", "Repository", "is_local_name", "open_repository", "read_from"]

T = TypeVar("T")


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

    def recover(self, error: MissingFileError | HubError) -> bool:
        """Whether it has turned to another source of files, with which a second attempt may succeed."""


def open_repository(name: str, arguments: EngineArgs, revision: str | None) -> Repository:
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        raise CheckpointError(f"{name} is a file. Give the folder that holds it.")
    if not name or is_local_name(name) or name.count("/") > 1:
        raise CheckpointError(f"The folder {name!r} does not exist. Give a model's folder, or its Hugging Face name.")
    # Imported here so that a local model never loads the Hub's client.
    from octavo.checkpoints.hub import HubRepository

    return HubRepository(name, revision, arguments.download_dir, arguments.hf_token, arguments.local_files_only)


def is_local_name(name: str) -> bool:
    return os.path.isabs(name) or name.startswith((".", "~"))


def read_from(repository: Repository, read: Callable[[Repository], T]) -> T:
    """A cache may lack what a slow Hub has, and the Hub may refuse a newer commit of what is cached."""
    try:
        return read(repository)
    except (MissingFileError, HubError) as error:
        if not repository.recover(error):
            raise
        try:
            return read(repository)
        except MissingFileError as second:
            raise (error if isinstance(error, HubError) else second) from None
