"""`octavo list`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from octavo.cli import serve
from octavo.cli.command_line import Options
from octavo.cli.loading import make_catalog, make_planner
from octavo.cli.model_settings import ServerModels
from octavo.cli.terminal import printable
from octavo.config.machine import describe_size
from octavo.errors import OctavoError
from octavo.server.models.options import ModelSettings

if TYPE_CHECKING:
    from octavo.server.models.catalog import CheckedModel
    from octavo.server.models.planning import Planner

SUMMARY = "List the models on this machine, with their size, format and context, and whether they fit."
# So that it reads the same command line and config file.
GROUPS = serve.GROUPS
COMMON_FLAGS = ("models_dir", "memory_limit", "max_model_len", "config")


def run(options: Options) -> None:
    models = ServerModels.read(options)
    planner = make_planner(models)
    checked = [_check(settings, planner) for settings in models.named]
    checked += make_catalog(models, planner, [model.entry for model in checked if model.entry]).check()
    if not checked:
        print("There are no models here. Download one, as in: octavo pull HuggingFaceTB/SmolLM2-360M-Instruct")
        return
    rows = [["NAME", "SIZE", "FORMAT", "CONTEXT", "MEMORY", "FITS"], *map(_row, checked)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for model in checked:
        if model.obstacle:
            print(f"\n{_line(model.name)}: {_line(model.obstacle)}")


def _check(settings: ModelSettings, planner: Planner) -> CheckedModel:
    from octavo.server.models.catalog import CheckedModel, describe_shortage

    name = settings.serving.model_names(settings.arguments)[0]
    try:
        entry, _ = planner.plan(replace(settings, arguments=replace(settings.arguments, local_files_only=True)))
    except OctavoError as error:
        return CheckedModel(name, None, str(error))
    return CheckedModel(name, entry, describe_shortage(entry, planner))


def _row(model: CheckedModel) -> list[str]:
    if model.entry is None:
        return [_line(model.name), "-", "-", "-", "-", "cannot run"]
    facts, weights = model.entry.facts, model.entry.facts.weights
    return [
        _line(model.name),
        describe_size(weights.byte_count),
        f"{weights.format}, {weights.precision}",
        "-" if model.obstacle else f"{facts.max_model_len:,}",
        describe_size(model.entry.memory_bytes),
        "no" if model.obstacle else "yes",
    ]


def _line(text: str) -> str:
    return printable(" ".join(text.encode(errors="backslashreplace").decode().split()))
