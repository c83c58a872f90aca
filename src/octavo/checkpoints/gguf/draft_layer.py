"""The layer after a model's own that drafts tokens. It is read apart, so that no fault in it stops the model."""

from __future__ import annotations

from octavo.checkpoints.checkpoint import StoredPart
from octavo.checkpoints.gguf.checkpoint import GgufCheckpoint
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.layout import Config, Layout
from octavo.errors import CheckpointError


def find_draft_layer(files: GgufFiles, layout: Layout, config: Config) -> StoredPart | None:
    """`files` has that layer's tensors alone. None if there are none, or if their types cannot be read."""
    # Copies of the model's own matrices.
    files = files.select(tuple(name for name in files.tensors if not _is_vocabulary(name)))
    try:
        files.fold_scales(lambda name: True)
        files.check_types()
    except CheckpointError:
        return None
    if not files.tensors:
        return None
    return StoredPart(files.packed_bytes, lambda: GgufCheckpoint(files.download(), layout, config))


def _is_vocabulary(name: str) -> bool:
    return ".nextn.embed_tokens." in name or ".nextn.shared_head_head." in name
