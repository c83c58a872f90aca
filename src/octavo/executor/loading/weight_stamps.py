"""The files that a model's weights come from, each with numbers that any write to it changes."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from octavo.checkpoints import adapter_files
from octavo.checkpoints.checkpoint import Checkpoint, FoundModel
from octavo.checkpoints.damage import unreadable
from octavo.checkpoints.folder import Folder
from octavo.checkpoints.gguf.checkpoint import GgufCheckpoint
from octavo.checkpoints.gguf.projector import ProjectedCheckpoint
from octavo.checkpoints.tensor_files import weight_file_names


class FileStamp(NamedTuple):
    path: Path
    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def take(cls, path: Path) -> FileStamp:
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def stamp_weights(model: FoundModel, checkpoint: Checkpoint) -> list[FileStamp]:
    """`checkpoint` is the model's. The order does not depend on where the files are."""
    paths: list[Path] = []
    if isinstance(checkpoint, ProjectedCheckpoint):
        paths, checkpoint = sorted({path for _, (path, _, _) in checkpoint.files.extents()}), checkpoint.text
    if isinstance(checkpoint, GgufCheckpoint):
        paths += sorted({path for _, (path, _, _) in checkpoint.files.extents()})
    else:
        folder = model.source.folder
        paths += [folder / name for name in weight_file_names(model.source, Folder(folder))]
    if model.adapter is not None:
        paths += [model.adapter.folder / name for name in (adapter_files.CONFIG, *adapter_files.WEIGHTS)]
        paths = [path for path in paths if path.exists()]
    return [FileStamp.take(path) for path in paths]
