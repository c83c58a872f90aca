"""What to tell the user of a file that is missing or not whole, whatever its format."""

from __future__ import annotations

import shlex
from pathlib import Path

from octavo.errors import CheckpointError

_POINTER = b"version https://git-lfs.github.com/spec/"
_MAY_BE_EMPTY = (".py", "merges.txt")
_CACHE_PREFIX = "models--"


class MissingFileError(CheckpointError):
    """A repository does not list a file that the model needs."""


class HubError(CheckpointError):
    """Something could not be had from the Hub."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def require_content(path: Path) -> None:
    """Refuses what an unfinished copy or clone leaves. A pointer could pass for a template or a vocabulary."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_POINTER))
    except OSError as error:
        raise unreadable(path, error) from error
    if start == _POINTER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, and not the file itself. Install Git LFS, and run `git lfs pull` there."
        )
    if not start and not path.name.endswith(_MAY_BE_EMPTY):
        raise CheckpointError(f"{path} is damaged: it is empty. {download_again(path)}")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    remedy = "Let this user read it." if isinstance(error, PermissionError) else download_again(path)
    return CheckpointError(f"Cannot read {path}: {error.strerror or error}. {remedy}")


def download_again(file: str | Path) -> str:
    """The remedy for a damaged file. The Hub's cache never checks its files, so there it takes a command."""
    path = Path(file)
    for snapshot in path.parents:
        root = snapshot.parent.parent
        if snapshot.parent.name == "snapshots" and root.name.startswith(_CACHE_PREFIX):
            name = root.name.removeprefix(_CACHE_PREFIX).replace("--", "/")
            words = ["hf", "download", name, path.relative_to(snapshot).as_posix(), "--revision", snapshot.name]
            return f"Download it again: {shlex.join([*words, '--cache-dir', str(root.parent), '--force-download'])}"
    return "Download it again."
