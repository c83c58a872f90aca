"""Finds the models on this machine, and checks each one once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from octavo.checkpoints.local_models import LocalModel, find_cached_models, find_models_under
from octavo.common.logs import log_fault, logger
from octavo.config.machine import describe_size, release_free_memory
from octavo.errors import OctavoError
from octavo.server.models.entry import ModelEntry
from octavo.server.models.options import ModelSettings
from octavo.server.models.planning import PROCESS_BYTES, Planner
from octavo.server.models.registry import FoundModels, plain_name


@dataclass(frozen=True)
class CheckedModel:
    name: str
    # None if Octavo cannot run it.
    entry: ModelEntry | None
    # Why it is not offered. It may quote paths.
    obstacle: str | None = None


class Catalog:
    """For one thread at a time."""

    def __init__(
        self,
        planner: Planner,
        shared: ModelSettings,
        folders: Sequence[str],
        has_cache: bool,
        named: Sequence[ModelEntry],
    ) -> None:
        """`shared` has the flags that are for every model. One whose name a `named` model has is left out."""
        self._planner, self._shared = planner, shared
        self._folders = [Path(folder).expanduser().absolute() for folder in folders]
        self._has_cache = has_cache
        self._named = {plain_name(name): entry for entry in named for name in entry.listed_names()}
        self._checked: dict[LocalModel, CheckedModel] = {}

    def check(self, on_new: Callable[[CheckedModel], None] = lambda _: None) -> list[CheckedModel]:
        by_name: dict[str, LocalModel] = {}
        for local in self._walk():
            key = plain_name(local.name)
            if (entry := self._named.get(key)) is None:
                by_name.setdefault(local.name, local)
            elif plain_name(entry.arguments.model) == key:
                entry.unlisted_names = list(dict.fromkeys([*entry.unlisted_names, *local.other_names]))
        earlier, self._checked = self._checked, {}
        for _, local in sorted(by_name.items()):
            self._checked[local] = earlier.get(local) or self._check(local)
            if local not in earlier:
                on_new(self._checked[local])
                release_free_memory()
        return list(self._checked.values())

    def find(self) -> FoundModels:
        checked = self.check(_log_obstacle)
        broken = "Octavo cannot run it. `octavo list` and the server's log say why."
        return FoundModels(
            [model.entry for model in checked if model.entry and not model.obstacle],
            {model.name: model.obstacle if model.entry else broken for model in checked if model.obstacle},
        )

    def _walk(self) -> Iterator[LocalModel]:
        for folder in self._folders:
            yield from find_models_under(folder)
        if self._has_cache:
            yield from find_cached_models(self._shared.arguments.download_dir)

    def _check(self, local: LocalModel) -> CheckedModel:
        shared = self._shared
        # Nobody has named this model, so nobody has vouched for its code.
        arguments = replace(shared.arguments, model=str(local.path), trust_remote_code=False, local_files_only=True)
        serving = replace(shared.serving, served_model_name=[local.name])
        try:
            entry, _ = self._planner.plan(replace(shared, arguments=arguments, serving=serving))
        except Exception as error:  # One odd folder must not take the other models with it.
            if not isinstance(error, OctavoError | OSError):
                log_fault(error)
            return CheckedModel(local.name, None, str(error))
        entry.unlisted_names = list(local.other_names)
        entry.facts = replace(entry.facts, root=local.name, created=local.modified)
        return CheckedModel(local.name, entry, describe_shortage(entry, self._planner))


def describe_shortage(entry: ModelEntry, planner: Planner) -> str | None:
    if entry.memory_bytes <= planner.memory_bytes:
        return None
    return (
        f"With the server it needs {describe_size(entry.memory_bytes + PROCESS_BYTES)}, and --memory-limit is "
        f"{describe_size(planner.memory_limit)}. Raise that, or take a smaller model or quantisation."
    )


def _log_obstacle(model: CheckedModel) -> None:
    if model.obstacle:
        logger.info("not offering %s. %s", model.name, model.obstacle)
