"""Fetches and parses a model's small files, so that it can be refused before its weights are downloaded."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from octavo.checkpoints.damage import MissingFileError, download_again, unreadable
from octavo.checkpoints.overrides import override
from octavo.checkpoints.repository import Repository, open_repository, read_from
from octavo.config import generation
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError, ConfigurationError

_MODEL_FILES = {
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
}
_TOKENIZER_FILES = {
    "config.json",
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
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
}


def read_source(arguments: EngineArgs, repository: Repository) -> ModelSource:
    if "config.json" not in repository.files:
        raise MissingFileError(
            f"{arguments.model} has no config.json. Give a model in the Hugging Face layout, or a GGUF file."
        )
    wanted = [name for name in repository.files if name in _MODEL_FILES]
    wanted += _code_files(arguments, repository)
    other_tokenizer = fetch_other_tokenizer(arguments)
    folder = repository.fetch(wanted if other_tokenizer else wanted + _tokenizer_files(repository))
    generation_config = folder / "generation_config.json"
    stored = read_json(generation_config) if generation_config.is_file() else {}
    return ModelSource(
        name=arguments.model,
        folder=folder,
        tokenizer=other_tokenizer or folder,
        config=override(read_json(folder / "config.json"), arguments.hf_overrides or {}),
        generation_config=choose_generation_config(arguments, stored),
    )


def choose_generation_config(arguments: EngineArgs, stored: dict[str, Any]) -> dict[str, Any]:
    """The generation config to run with, where `stored` is the model's own."""
    if arguments.generation_config not in ("auto", "vllm"):
        path = Path(arguments.generation_config).expanduser() / "generation_config.json"
        if not path.is_file():
            raise ConfigurationError(
                f"generation_config must be auto, vllm or a folder with a {path.name}, but {path} does not exist."
            )
        # The model's end tokens stay, unless that file names others.
        stored = {"eos_token_id": stored.get("eos_token_id"), **read_json(path)}
    return generation.apply_arguments(stored, arguments)


def fetch_other_tokenizer(arguments: EngineArgs) -> Path | None:
    """The folder of the tokenizer that the user gave, unless that is the model's own."""
    revision = arguments.tokenizer_revision
    if arguments.tokenizer in (None, arguments.model) and revision in (None, arguments.revision):
        return None
    return fetch_tokenizer(arguments.tokenizer or arguments.model, arguments, revision)


def fetch_tokenizer(name: str, arguments: EngineArgs, revision: str | None) -> Path:
    def fetch(repository: Repository) -> Path:
        files = _tokenizer_files(repository)
        if files in ([], ["config.json"]):
            raise MissingFileError(f"{name} has no tokenizer's files. Give --tokenizer a model with a tokenizer.json.")
        return repository.fetch(files + _code_files(arguments, repository))

    return read_from(open_repository(name, arguments, revision), fetch)


def _code_files(arguments: EngineArgs, repository: Repository) -> list[str]:
    return [name for name in repository.files if name.endswith(".py")] if arguments.trust_remote_code else []


def _tokenizer_files(repository: Repository) -> list[str]:
    wanted = _TOKENIZER_FILES if "tokenizer.json" in repository.files else _TOKENIZER_FILES | _VOCABULARY_FILES
    return [name for name in repository.files if name in wanted or name.startswith("additional_chat_templates/")]


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, the parser takes a byte-order mark and UTF-16 too.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot read {path}: it is damaged or cut off ({error}). {download_again(path)}"
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. {download_again(path)}")
    return content
