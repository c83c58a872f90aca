"""Finds a model by the user's name for it, and picks the reader of its format."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from octavo.checkpoints import adapter_files
from octavo.checkpoints.adapted_model import find_adapted_model
from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.gguf.header import MAGIC
from octavo.checkpoints.gguf.model import find_gguf_model
from octavo.checkpoints.gguf.naming import choose_file, is_gguf_name, model_files, usual_file
from octavo.checkpoints.gguf.projector import add_projector
from octavo.checkpoints.overrides import override
from octavo.checkpoints.repository import Folder, Repository, is_local_name, open_repository, read_from
from octavo.checkpoints.safetensors_model import find_safetensors_model
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError

# One letter before the colon is a drive.
_TAGGED = re.compile(r"(..+):([\w.-]+)")
# As Ollama names a model on the Hub. Its tag `latest` stands for none.
_WITH_HOST = re.compile(r"(?:https://)?(?:hf|huggingface)\.co/([^/]+/.+?)(?::latest)?", re.IGNORECASE)
_FILE_ON_HUB = re.compile(r"([^/]+/[^/]+)/(.+)")


def find_model(arguments: EngineArgs) -> FoundModel:
    name = arguments.model if os.path.exists(arguments.model) else without_host(arguments.model)
    if located := _locate_gguf(name, arguments):
        repository, choose = located
        return read_from(repository, lambda source: _find_gguf(arguments, source, choose(source)))
    return read_from(open_repository(name, arguments, arguments.revision), partial(_find_by_files, arguments))


def without_host(name: str) -> str:
    """hf.co/OWNER/MODEL:Q4_K_M is OWNER/MODEL:Q4_K_M."""
    return match[1] if (match := _WITH_HOST.fullmatch(name)) else name


def _find_by_files(arguments: EngineArgs, repository: Repository) -> FoundModel:
    if _prefers_gguf(arguments, repository):
        usual = usual_file(repository.files) if _WITH_HOST.fullmatch(arguments.model) else None
        return _find_gguf(arguments, repository, usual or choose_file(arguments.model, repository.files, None))
    if adapter_files.CONFIG in repository.files:
        return find_adapted_model(arguments, repository)
    return find_safetensors_model(arguments, repository)


def _find_gguf(arguments: EngineArgs, repository: Repository, file_name: str) -> FoundModel:
    model = find_gguf_model(arguments, repository, file_name)
    if arguments.reads_images:
        model = add_projector(model, repository, file_name)
    source = replace(model.source, config=override(model.source.config, arguments.hf_overrides or {}))
    return replace(model, source=source, stored_config=model.source.config)


def _locate_gguf(name: str, arguments: EngineArgs) -> tuple[Repository, Callable[[Repository], str]] | None:
    """If the name itself says that the model is a GGUF one: its repository, and what picks its file there."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return None
    if os.path.isfile(path):
        folder = Folder(path.parent)
        # Ollama's files have no extension.
        with folder.open(path.name, 0, len(MAGIC)) as file:
            if not is_gguf_name(name) and file.read(len(MAGIC)) != MAGIC:
                return None
        _require_gguf_allowed(arguments)
        return folder, lambda _: path.name
    if tagged := _TAGGED.fullmatch(name):
        _require_gguf_allowed(arguments)
        repository = open_repository(tagged[1], arguments, arguments.revision)
        return repository, lambda source: choose_file(tagged[1], source.files, tagged[2])
    if not is_gguf_name(name):
        return None
    if is_local_name(name) or os.path.isdir(path.parent):
        raise CheckpointError(f"The file {name!r} does not exist. For one on the Hub, give OWNER/MODEL/FILE.gguf.")
    # With a single slash, it is the repository's name that ends so.
    on_hub = _FILE_ON_HUB.fullmatch(name)
    if on_hub is None:
        return None
    _require_gguf_allowed(arguments)
    owner_and_model, wanted = on_hub.groups()
    repository = open_repository(owner_and_model, arguments, arguments.revision)
    return (
        repository,
        lambda source: wanted if wanted in source.files else choose_file(owner_and_model, source.files, wanted),
    )


def _require_gguf_allowed(arguments: EngineArgs) -> None:
    if arguments.load_format in ("safetensors", "hf"):
        raise ConfigurationError(
            f"{arguments.model} is a GGUF model, but load_format is {arguments.load_format}. Drop load_format."
        )


def _prefers_gguf(arguments: EngineArgs, repository: Repository) -> bool:
    if arguments.load_format == "gguf":
        return True
    if not model_files(repository.files):
        return False
    # Many GGUF repositories have a config.json too.
    if "config.json" in repository.files and any(name.endswith(".safetensors") for name in repository.files):
        return arguments.quantization == "gguf" and arguments.load_format == "auto"
    _require_gguf_allowed(arguments)
    return True
