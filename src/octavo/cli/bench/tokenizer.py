"""Loads a served model's tokenizer without torch or Transformers."""

from __future__ import annotations

from pathlib import Path

import tokenizers

from octavo.checkpoints.gguf.header import read_header
from octavo.checkpoints.gguf.ollama import restate_keys
from octavo.checkpoints.gguf.vocabulary import read_tokenizer
from octavo.checkpoints.repository import Folder, open_repository
from octavo.cli.terminal import printable
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.files import read_settings

_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is a local GGUF file, or a folder or a repository with a tokenizer.json."""
    path = Path(name).expanduser()
    try:
        return _from_gguf(path) if path.is_file() else _from_repository(name)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(
            printable(f"The model's tokenizer is needed to make prompts. Name it with --tokenizer. Cause: {error}")
        ) from error


def _from_gguf(path: Path) -> Tokenizer:
    def read(start: int, size: int) -> bytes:
        with Folder(path.parent).open(path.name, start, size) as file:
            return file.read(size)

    return Tokenizer.load(read_tokenizer(restate_keys(read_header(str(path), read)[0])))


def _from_repository(name: str) -> Tokenizer:
    repository = open_repository(name, EngineArgs(name), None)
    if "tokenizer.json" not in repository.files:
        raise CheckpointError(f"{name} has no tokenizer.json.")
    folder = repository.fetch([file for file in _FILES if file in repository.files])
    # `Tokenizer.load` turns to Transformers for an unusual class. Lengths need no such care: the server counts.
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing more exact.
        raise CheckpointError(f"Cannot read {folder / 'tokenizer.json'}: {error}.") from error
    return Tokenizer(backend, read_settings(folder / "tokenizer_config.json"), folder)
