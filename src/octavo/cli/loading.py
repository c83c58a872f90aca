"""Loads the models for the commands that answer requests."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from octavo.cli.model_settings import ServerModels
from octavo.cli.signals import run_briefly
from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.config.machine import describe_size, release_free_memory
from octavo.errors import CheckpointError, ConfigurationError
from octavo.server.models.options import ModelSettings
from octavo.server.serving.options import ServerOptions

if TYPE_CHECKING:
    from octavo.engine.async_llm import AsyncLLM
    from octavo.server.models.catalog import Catalog
    from octavo.server.models.entry import ModelEntry
    from octavo.server.models.planning import Planner
    from octavo.server.models.registry import ModelRegistry

# A step can take minutes. The command is ending, and ranks follow it by themselves.
_SHUTDOWN_SECONDS = 1.0


@contextmanager
def running_models(
    arguments: EngineArgs, serving: ServerOptions, kind: type[AsyncLLM] | None = None
) -> Iterator[ModelRegistry]:
    """One model, which stays loaded."""
    from octavo.engine.async_llm import AsyncLLM
    from octavo.server.models.entry import ModelEntry
    from octavo.server.models.registry import ModelRegistry
    from octavo.server.serving.served_model import ServedModel

    model = ServedModel.start(arguments, serving, kind or AsyncLLM)
    try:
        yield ModelRegistry([ModelEntry.permanent(model)])
    finally:
        run_briefly(model.engine.shutdown, _SHUTDOWN_SECONDS)


@contextmanager
def models_on_demand(models: ServerModels) -> Iterator[ModelRegistry]:
    """Those that are named are checked and downloaded now, and MODEL is loaded."""
    from octavo.executor.cache_identity import digest_build
    from octavo.server.models.manager import ModelManager
    from octavo.server.models.registry import ModelRegistry

    if any(settings.arguments.prefix_cache_dir for settings in (models.shared, *models.named)):
        # By the first load, an upgrade may have replaced the files of the code that is running.
        with suppress(ImportError):
            digest_build()
    planner = make_planner(models)
    named = [_prepare(settings, planner) for settings in models.named]
    catalog = make_catalog(models, planner, named)
    manager = ModelManager(planner.memory_bytes, models.options.idle_timeout)
    registry = ModelRegistry(named, manager, catalog.find, has_default=models.default is not None)
    names = ", ".join(entry.names[0] for entry in registry)
    hint = "none yet. Download one, as in: octavo pull HuggingFaceTB/SmolLM2-360M-Instruct"
    logger.info("models, within %s of memory: %s", describe_size(planner.memory_limit), names or hint)
    gc.collect()
    release_free_memory()
    # Before any model loads, since a frozen one could never be collected.
    gc.freeze()
    try:
        if registry.default is not None:
            manager.preload(registry.default)
        yield registry
    finally:
        run_briefly(manager.close, _SHUTDOWN_SECONDS)


def make_planner(models: ServerModels) -> Planner:
    from octavo.server.models.planning import Planner, default_memory_limit

    limit = models.options.memory_limit or default_memory_limit(models.shared.arguments)
    return Planner(limit, is_alone=models.is_alone)


def make_catalog(models: ServerModels, planner: Planner, named: Sequence[ModelEntry]) -> Catalog:
    from octavo.server.models.catalog import Catalog

    return Catalog(planner, models.shared, models.options.models_dir or (), models.has_cache, named)


def _prepare(settings: ModelSettings, planner: Planner) -> ModelEntry:
    from octavo.checkpoints.adapter_files import find_adapter
    from octavo.server.models.catalog import describe_shortage

    try:
        entry, footprint = planner.plan(settings)
        if shortage := describe_shortage(entry, planner):
            raise ConfigurationError(shortage)
        footprint.download()
        for adapter in entry.adapters.values():
            find_adapter(adapter.lora_path, settings.arguments)
    except (CheckpointError, ConfigurationError) as error:
        raise ConfigurationError(f"Cannot serve {settings.arguments.model}. {error}") from error
    return entry
