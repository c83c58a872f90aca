"""One model that the server offers."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from octavo.config.arguments import EngineArgs
from octavo.lora.request import LoRARequest
from octavo.server.models.facts import ModelFacts
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.served_model import ServedModel


@dataclass(eq=False)
class ModelEntry:
    # Replies carry the first.
    names: list[str]
    # Requests may use these too, and no listing shows them.
    unlisted_names: list[str]
    arguments: EngineArgs
    options: ServerOptions
    facts: ModelFacts
    # They outlast an unload.
    adapters: dict[str, LoRARequest]
    # Blocks until the model is ready. None for one that stays loaded for as long as the server runs.
    load: Callable[[], ServedModel] | None = None
    # The most that it takes while it is loaded.
    memory_bytes: int = 0

    # The rest belongs to `ModelManager`.
    model: ServedModel | None = None
    request_count: int = 0
    # The requests that wait for it to load, in order, with the times of their arrival.
    waiting: dict[asyncio.Future[ServedModel], float] = field(default_factory=dict)
    used_at: float = 0.0
    # How long it stays without a request.
    idle_seconds: float = math.inf
    # It is to be unloaded, so it admits no more requests.
    is_draining: bool = False
    # Its files have changed or gone.
    is_withdrawn: bool = False

    @classmethod
    def permanent(cls, model: ServedModel) -> ModelEntry:
        arguments, options = model.engine.config.arguments, model.options
        unlisted = options.unlisted_names(arguments)
        return cls(model.names, unlisted, arguments, options, ModelFacts.of_loaded(model), model.adapters, model=model)

    @property
    def status(self) -> Literal["loaded", "loading", "unloaded"]:
        if self.model is not None and not self.is_draining:
            return "loaded"
        return "loading" if self.waiting else "unloaded"

    def listed_names(self) -> list[str]:
        """Its own, and then those of its adapters."""
        return [*self.names, *self.adapters]
