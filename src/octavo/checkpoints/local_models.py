"""Finds the models that lie in a folder or in the Hugging Face cache. It opens no model's file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from octavo.checkpoints.folder import Folder
from octavo.checkpoints.gguf.naming import all_parts, model_files, projector_files, shortest_name, usual_file
from octavo.errors import CheckpointError

# LM Studio keeps a model two folders down, and a large one's parts lie one further.
_DEPTH = 3
_CACHED_PREFIX = "models--"
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")


@dataclass(frozen=True)
class LocalModel:
    """Two are equal for as long as the files stay as they are."""

    name: str
    other_names: tuple[str, ...]
    # A folder, or a GGUF file.
    path: Path
    # The name, size and time of each file.
    files: tuple[tuple[str, int, int], ...]

    @property
    def modified(self) -> int:
        return max((nanoseconds for *_, nanoseconds in self.files), default=0) // 10**9


def find_models_under(root: Path, folder: Path | None = None) -> Iterator[LocalModel]:
    """Each has its path below `root` as its name, without a GGUF file's endings."""
    folder = folder or root
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return
    parts = folder.relative_to(root).parts
    folders = [name for name in names if os.path.isdir(folder / name)]
    files = [name for name in names if os.path.isfile(folder / name)]
    if _is_checkpoint(files):
        yield _checkpoint("/".join(parts) or root.resolve().name, folder, files)
    for stem, file in model_files(files).items():
        yield _gguf("/".join([*parts, stem]), (str(folder / file),), folder, file, files)
    for name in folders:
        if name.startswith(_CACHED_PREFIX):
            yield from _find_in_repository(folder / name)
        elif len(parts) < _DEPTH:
            yield from find_models_under(root, folder / name)


def find_cached_models(cache: str | None) -> Iterator[LocalModel]:
    """Each has its name on the Hub, with a GGUF file's tag. Of two with one name, the first is the current one."""
    for repository in sorted(Path(cache or constants.HF_HUB_CACHE).expanduser().absolute().glob(f"{_CACHED_PREFIX}*")):
        yield from _find_in_repository(repository)


def _find_in_repository(repository: Path) -> Iterator[LocalModel]:
    """Files that were downloaded at different commits lie in different snapshots."""
    name, current = repository.name.removeprefix(_CACHED_PREFIX).replace("--", "/"), ""
    with suppress(OSError, ValueError):
        current = (repository / "refs" / constants.DEFAULT_REVISION).read_text("utf-8").strip()
    with suppress(OSError, CheckpointError):
        snapshots = sorted(
            repository.glob("snapshots/*"), key=lambda path: (path.name != current, -path.stat().st_mtime)
        )
        for snapshot in snapshots:
            files = Folder(snapshot).files
            if _is_checkpoint(files):
                yield _checkpoint(name, snapshot, files)
            models = model_files(files)
            tagged = {shortest_name(name, models, stem): file for stem, file in models.items()}
            for own, file in tagged.items():
                others = [f"{name}/{file}", *[name] * (file == usual_file(files))]
                # A download's tag also picks Unsloth's file of that type, where no plain one stands beside it.
                if (plain := own.replace(":UD-", ":")) not in tagged:
                    others.append(plain)
                yield _gguf(own, tuple(others), snapshot, file, files)


def _is_checkpoint(files: Iterable[str]) -> bool:
    names = {name for name in files if "/" not in name}
    return "config.json" in names and any(name.endswith(".safetensors") for name in names)


def _checkpoint(name: str, folder: Path, files: Iterable[str]) -> LocalModel:
    return LocalModel(name, (), folder, _describe(folder, (f for f in files if f.endswith(_CHECKPOINT_SUFFIXES))))


def _gguf(name: str, other_names: tuple[str, ...], folder: Path, file: str, files: Iterable[str]) -> LocalModel:
    own = [*all_parts(file), *projector_files(list(files), file)]
    return LocalModel(name, other_names, folder / file, _describe(folder, own))


def _describe(folder: Path, files: Iterable[str]) -> tuple[tuple[str, int, int], ...]:
    described = []
    for name in files:
        with suppress(OSError):
            status = (folder / name).stat()
            described.append((name, status.st_size, status.st_mtime_ns))
    return tuple(described)
