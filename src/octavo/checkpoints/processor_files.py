"""Finds the settings with which a model's images are prepared."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from octavo.checkpoints.source import read_json
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError

# In the config of a GGUF model that has an mmproj file: that file's name, and what it says of the processor.
PROJECTOR_KEY = "mmproj"


def tower_family(config: Mapping[str, Any]) -> str:
    """The type of the whole model. A GGUF model has that of its text part."""
    return str(config.get(PROJECTOR_KEY, config).get("model_type")).removesuffix("_text")


def read_processor_settings(source: ModelSource) -> tuple[dict[str, Any], str]:
    """Those of Transformers' image processor, and the file that they are from."""
    if projector := source.config.get(PROJECTOR_KEY):
        return projector["image_processor"], projector["file"]
    # Transformers 5 nests the settings in the first file, and earlier versions wrote the second.
    path = source.folder / "processor_config.json"
    if path.is_file() and (stored := read_json(path).get("image_processor")) is not None:
        return stored, str(path)
    path = source.folder / "preprocessor_config.json"
    if not path.is_file():
        raise CheckpointError(
            f"{source.name} has no {path.name}, which says how to prepare images. Copy it from the model that "
            "this one was made from, or run on text alone with --limit-mm-per-prompt image=0."
        )
    return read_json(path), str(path)
