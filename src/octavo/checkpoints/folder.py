"""A model's files in a folder on this machine."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from octavo.checkpoints.damage import HubError, MissingFileError, require_content, unreadable
from octavo.errors import CheckpointError


class Folder:
    def __init__(self, path: Path) -> None:
        self.folder = path

    @cached_property
    def files(self) -> Sequence[str]:
        """Two levels deep, which is as deep as any checkpoint goes."""
        if not os.access(self.folder, os.R_OK | os.X_OK):
            raise CheckpointError(f"Cannot read the folder {self.folder}. Let this user list and enter it.")
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if os.path.isfile(path))

    def label(self, file: str) -> str:
        return str(self.folder / file)

    @contextmanager
    def open(self, file: str, start: int, size: int) -> Iterator[io.BufferedIOBase]:
        path = self.folder / file
        if start == 0:
            require_content(path)
        try:
            with path.open("rb") as stream:
                stream.seek(min(start, os.fstat(stream.fileno()).st_size))
                yield stream
        except OSError as error:
            raise unreadable(path, error) from error

    def fetch(self, files: Sequence[str]) -> Path:
        for name in files:
            require_content(self.folder / name)
        return self.folder

    def recover(self, error: MissingFileError | HubError) -> bool:
        return False
