"""Fetches and parses a model's small files, so that it can be refused before its weights are downloaded."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from octavo.checkpoints.repository import Repository, open_repository
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError

_MODEL_FILES = {"config.json", "generation_config.json", "model.safetensors.index.json"}
_TOKENIZER_FILES = {
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
}
# Needed only where there is no tokenizer.json.
_VOCABULARY_FILES = {
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "config.json",
}


def read_source(arguments: EngineArgs, repository: Repository) -> ModelSource:
    if "config.json" not in repository.files:
        raise CheckpointError(f"{arguments.model} has no config.json. Give a model in the Hugging Face layout.")
    wanted = [name for name in repository.files if name in _MODEL_FILES]
    if arguments.tokenizer in (None, arguments.model):
        folder = tokenizer_folder = repository.fetch(wanted + _tokenizer_files(repository))
    else:
        folder = repository.fetch(wanted)
        tokenizer_repository = open_repository(str(arguments.tokenizer), arguments, None)
        tokenizer_folder = tokenizer_repository.fetch(_tokenizer_files(tokenizer_repository))
    generation_config = folder / "generation_config.json"
    return ModelSource(
        name=arguments.model,
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        config=override(read_json(folder / "config.json"), arguments.hf_overrides or {}),
        generation_config=read_json(generation_config) if generation_config.is_file() else {},
    )


def _tokenizer_files(repository: Repository) -> list[str]:
    wanted = _TOKENIZER_FILES if "tokenizer.json" in repository.files else _TOKENIZER_FILES | _VOCABULARY_FILES
    return [name for name in repository.files if name in wanted or name.startswith("additional_chat_templates/")]


def override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config of a part, such as `text_config`, is merged. Any other value is replaced."""
    merged = dict(config)
    for key, value in overrides.items():
        nested = key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = override(config[key], value) if nested else value
    return merged


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, the parser takes a byte-order mark and UTF-16 too.
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Repair the file, or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair the file, or download it again.")
    return content
