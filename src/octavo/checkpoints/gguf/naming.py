"""Picks a model's files from a repository that may hold many quantisations, each whole or in parts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from octavo.checkpoints.damage import MissingFileError
from octavo.errors import CheckpointError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:(?:[it]?q\d|(?:mx|nv)fp4)(?:_[a-z0-9]{1,3})*|(?:bf|fp?)\d\d)(?![a-z0-9])", re.IGNORECASE
)
# Vision projectors, calibration data and heads that draft tokens, which lie beside models. In the middle of a name,
# "imatrix" and "MTP" say how a model was made and what it includes.
_COMPANION = re.compile(
    r"mmproj|(?:^|/)(?:imatrix|(?:mtp|dflash|eagle3)[-_.])[^/]*$|[._]imatrix\.gguf$|(?:^|/)mtp/", re.IGNORECASE
)
_IMATRIX_ENDING = re.compile(r"-imatrix\.gguf$", re.IGNORECASE)
_PROJECTOR_TYPES = ("BF16", "F16", "FP16", "F32", "FP32", "Q8_0")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def model_files(files: Sequence[str]) -> dict[str, str]:
    """One file of each model, by its name without the endings. A whole file wins over parts."""
    names = sorted(name for name in files if is_gguf_name(name) and not _is_companion(name))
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
    choices = [shortest_name(repository_name, models, stem) for stem in matches or models]
    kind = CheckpointError if matches else MissingFileError
    raise kind(f"{repository_name} {problem}. Give one of these:\n  " + "\n  ".join(choices))


def usual_file(files: Sequence[str]) -> str | None:
    """The one that Ollama takes for a name with no tag."""
    models = model_files(files)
    stems = _matching(list(models), "Q4_K_M") or list(models)
    return models[stems[0]] if len(stems) == 1 else None


def gguf_model_name(file_name: str) -> str:
    """Without the extension, and the number of a part."""
    return _stem(_PART.sub("", file_name))


def projector_files(files: Sequence[str], model_file: str) -> list[str]:
    """The `mmproj` files that may belong to a model, best first. One that names no model may yet be another's."""
    model = PurePosixPath(_PART.sub("", model_file))
    model_words, ranked = _words(model.name), []
    for name in files:
        path = PurePosixPath(name)
        if not is_gguf_name(name) or "mmproj" not in path.name.lower() or path.parent not in model.parents:
            continue
        if (words := _words(path.name)) <= model_words:
            kind = "".join(_QUANTIZATION.findall(path.stem)[-1:]).upper()
            precision = _PROJECTOR_TYPES.index(kind) if kind in _PROJECTOR_TYPES else len(_PROJECTOR_TYPES)
            ranked.append((-len(path.parts), -len(words), precision, name))
    return [name for *_, name in sorted(ranked)]


def names_no_model(projector_file: str) -> bool:
    return not _words(PurePosixPath(projector_file).name)


def projector_name(model_file: str) -> str:
    """A name that ties an `mmproj` file to this model."""
    return f"mmproj-{gguf_model_name(PurePosixPath(model_file).name)}.gguf"


def all_parts(name: str) -> list[str]:
    """The files of the model to which this one belongs."""
    match = _PART.search(name)
    if match is None or not int(match[1]):
        return [name]
    return [_PART.sub(f"-{part:05}-of-{match[1]}", name) for part in range(1, int(match[1]) + 1)]


def _is_companion(name: str) -> bool:
    # Model-Q4_K_M-imatrix.gguf is a model, and Model-imatrix.gguf is not.
    return bool(_COMPANION.search(name) or (_IMATRIX_ENDING.search(name) and not _QUANTIZATION.search(name)))


def _stem(file_name: str) -> str:
    """Ollama's files have no extension."""
    return file_name[: -len(".gguf")] if is_gguf_name(file_name) else file_name


def _words(file_name: str) -> set[str]:
    """Those that tell one model from another."""
    stem = _QUANTIZATION.sub("", _stem(file_name)).lower()
    return set(re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", stem)) - {"mmproj", "model", "vision", "ggml"}


def _matching(stems: Sequence[str], tag: str) -> list[str]:
    """Q4_K does not match Q4_K_M, nor F16 BF16. Q4_K_M matches UD-Q4_K_M only where there is no plain one."""
    ending = rf"{re.escape(tag.removesuffix('.gguf'))}(?![^-./])"
    matches = [stem for stem in stems if re.search(rf"(?<![^-._/]){ending}", stem, re.IGNORECASE)]
    return [stem for stem in matches if not re.search(rf"(?<![^-._/])UD-{ending}", stem, re.IGNORECASE)] or matches


def shortest_name(repository_name: str, models: dict[str, str], stem: str) -> str:
    """Of one of `model_files`."""
    tags = _QUANTIZATION.findall(stem)
    if tags and _matching(list(models), tags[-1]) == [stem]:
        return f"{repository_name}:{tags[-1]}"
    return f"{repository_name}/{models[stem]}"
