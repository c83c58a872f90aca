"""A file of weights on this machine. It is never mapped: that would kill the process if the file were cut short."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octavo.checkpoints.damage import download_again, unreadable
from octavo.errors import CheckpointError


class WeightFile:
    def __init__(self, path: Path) -> None:
        """Make it before the header is read. From then on the file must stay as it is."""
        self.path = path
        self._version = self._find_version()
        self.size = self._version[0]

    @contextmanager
    def open_bytes(self) -> Iterator[FileIO]:
        try:
            with FileIO(self.path) as stream:
                yield stream
        except OSError as error:
            raise unreadable(self.path, error) from error
        self.require_unchanged()

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        # NumPy asks for huge pages, and so has far fewer page faults than PyTorch.
        octets = np.empty(size, np.uint8)
        rest = octets.data
        with self.open_bytes() as stream:
            stream.seek(start)
            while rest and (count := stream.readinto(rest)):
                rest = rest[count:]
        if rest:
            raise CheckpointError(f"{self.path} is damaged or cut off (it ends early). {download_again(self.path)}")
        return octets

    def require_unchanged(self) -> None:
        if self._find_version() != self._version:
            raise CheckpointError(
                f"{self.path} changed while it was being read. Start again once nothing writes to it."
            )

    def _find_version(self) -> tuple[int, int]:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise unreadable(self.path, error) from error
        return status.st_size, status.st_mtime_ns
