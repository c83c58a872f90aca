"""A digest of a model's weights that costs about the same at any size: it reads a sample of every tensor."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.damage import unreadable
from octavo.checkpoints.folder import Folder
from octavo.checkpoints.gguf.checkpoint import GgufCheckpoint
from octavo.checkpoints.gguf.projector import ProjectedCheckpoint
from octavo.checkpoints.tensor_files import weight_file_names

# Digests are kept in files. A change to either number makes every model seem another.
_SAMPLE_BYTES = 64 * 2**20
_PIECES_OF_A_TENSOR = 4


def digest_weights(model: FoundModel) -> str:
    """The same however the tensors are shared among files. Downloads the weights if they are not there yet."""
    checkpoint = model.open_checkpoint()
    extents = {}
    if isinstance(checkpoint, ProjectedCheckpoint):
        extents, checkpoint = dict(checkpoint.files.extents()), checkpoint.text
    extents |= dict(checkpoint.files.extents() if isinstance(checkpoint, GgufCheckpoint) else _extents(model))
    piece = max(1024, _SAMPLE_BYTES // (_PIECES_OF_A_TENSOR * max(len(extents), 1)))
    digest = hashlib.sha256()
    for name, (path, start, size) in sorted(extents.items()):
        digest.update(f"{name} {size}".encode())
        try:
            with path.open("rb", buffering=0) as file:
                for index in range(_PIECES_OF_A_TENSOR):
                    # The pieces reach both ends, and leave no gap in a small tensor.
                    file.seek(start + max(size - piece, 0) * index // (_PIECES_OF_A_TENSOR - 1))
                    digest.update(file.read(min(piece, size)))
        except OSError as error:
            raise unreadable(path, error) from error
    return digest.hexdigest()


def _extents(model: FoundModel) -> Iterator[tuple[str, tuple[Path, int, int]]]:
    """Of safetensors files that have been opened, and so checked."""
    folder = model.source.folder
    for name in weight_file_names(model.source, Folder(folder)):
        with (folder / name).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for tensor, entry in header.items():
                start, end = entry["data_offsets"]
                yield tensor, (folder / name, file.tell() + start, end - start)
