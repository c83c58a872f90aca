"""Picks a model's files from a repository that may hold many quantisations, each whole or in parts."""

from __future__ import annotations

import re
from collections.abc import Sequence

from octavo.checkpoints.damage import MissingFileError
from octavo.errors import CheckpointError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:(?:[it]?q\d|mxfp4)(?:_[a-z0-9]{1,3})*|(?:bf|fp?)\d\d)(?![a-z0-9])", re.I)
# Vision projectors and calibration data, which lie beside models.
_COMPANION = re.compile(r"mmproj|(?:^|/)imatrix[^/]*$", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def model_files(files: Sequence[str]) -> dict[str, str]:
    """One file of each model, by its name without the endings. A whole file wins over parts."""
    names = sorted(name for name in files if is_gguf_name(name) and not _COMPANION.search(name))
    names.sort(key=lambda name: _PART.search(name) is not None)
    models: dict[str, str] = {}
    for name in names:
        models.setdefault(_PART.sub("", name)[: -len(".gguf")], name)
    return models


def choose_file(repository_name: str, files: Sequence[str], tag: str | None) -> str:
    models = model_files(files)
    if not models:
        raise MissingFileError(f"{repository_name} holds no GGUF model. Name a repository or a folder that does.")
    matches = list(models) if tag is None else _matching(list(models), tag)
    if len(matches) == 1:
        return models[matches[0]]
    if tag is None:
        problem = "holds several GGUF models"
    else:
        problem = f"has {'several GGUF models' if matches else 'no GGUF model'} tagged {tag}"
    choices = [_shortest_choice(repository_name, models, stem) for stem in matches or models]
    kind = CheckpointError if matches else MissingFileError
    raise kind(f"{repository_name} {problem}. Give one of these:\n  " + "\n  ".join(choices))


def all_parts(name: str) -> list[str]:
    """The files of the model to which this one belongs."""
    match = _PART.search(name)
    if match is None or not int(match[1]):
        return [name]
    return [_PART.sub(f"-{part:05}-of-{match[1]}", name) for part in range(1, int(match[1]) + 1)]


def _matching(stems: Sequence[str], tag: str) -> list[str]:
    """Q4_K does not match Q4_K_M, nor F16 BF16."""
    pattern = re.compile(rf"(?<![^-._/]){re.escape(tag.removesuffix('.gguf'))}(?![^-./])", re.IGNORECASE)
    return [stem for stem in stems if pattern.search(stem)]


def _shortest_choice(repository_name: str, models: dict[str, str], stem: str) -> str:
    tags = _QUANTIZATION.findall(stem)
    if tags and _matching(list(models), tags[-1]) == [stem]:
        return f"{repository_name}:{tags[-1]}"
    return f"{repository_name}/{models[stem]}"
