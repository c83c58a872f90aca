"""Loads the model for the commands that answer requests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from octavo.cli.signals import run_briefly
from octavo.config.arguments import EngineArgs
from octavo.server.serving.options import ServerOptions

if TYPE_CHECKING:
    from octavo.engine.async_llm import AsyncLLM
    from octavo.server.serving.registry import ModelRegistry

# A step can take minutes. The command is ending, and ranks follow it by themselves.
_SHUTDOWN_SECONDS = 1.0


@contextmanager
def running_models(
    arguments: EngineArgs, serving: ServerOptions, kind: type[AsyncLLM] | None = None
) -> Iterator[ModelRegistry]:
    from octavo.engine.async_llm import AsyncLLM
    from octavo.server.serving.registry import ModelRegistry
    from octavo.server.serving.served_model import ServedModel

    adapters = serving.adapters(arguments).values()
    engine = (kind or AsyncLLM).from_engine_args(arguments, chat_template=serving.chat_template, lora_modules=adapters)
    try:
        yield ModelRegistry([ServedModel(engine, serving)])
    finally:
        run_briefly(engine.shutdown, _SHUTDOWN_SECONDS)
