"""Checkpoints made or changed tensor by tensor."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from octavo.checkpoints.discovery import find_model
from octavo.config.arguments import EngineArgs


def find(folder):
    return find_model(EngineArgs(str(folder)))


def open_tensors(folder, settings, tensors):
    """A checkpoint of just those tensors, with `settings` as its quantization_config."""
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return find(folder).open_checkpoint()


def edit_tensors(model, changes):
    """None removes a tensor."""
    path = Path(model, "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in {**load_file(path), **changes}.items() if tensor is not None}
    path.unlink()
    save_file(kept, path, metadata={"format": "pt"})
