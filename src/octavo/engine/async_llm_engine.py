"""`AsyncLLM` with the further methods that vLLM's asynchronous engine has, or had."""

from __future__ import annotations

import copy
from collections.abc import Generator
from functools import cached_property
from typing import Any

from octavo.engine.async_llm import AsyncLLM
from octavo.engine.description import EngineDescription, ModelConfig
from octavo.errors import EngineDeadError


class AsyncLLMEngine(AsyncLLM):
    """Make one with `from_engine_args`."""

    @cached_property
    def engine(self) -> EngineDescription:
        return EngineDescription(self._builder)

    @property
    def vllm_config(self) -> EngineDescription:
        return self.engine

    @property
    def model_config(self) -> ModelConfig:
        return self.engine.model_config

    @property
    def errored(self) -> bool:
        try:
            self._thread.check_health()
        except EngineDeadError:
            return True
        return False

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as Transformers loads it. Older scripts await this call, and may."""
        return self._awaitable_tokenizer

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    def shutdown_background_loop(self) -> None:
        self.shutdown()

    @cached_property
    def _awaitable_tokenizer(self) -> Any:
        plain = self.engine.get_tokenizer()

        def give_plain(_: object) -> Generator[None, None, Any]:
            yield from ()
            return plain

        # The subclass has no importable name, so a copy or a pickle is of the plain tokenizer.
        methods = {"__await__": give_plain, "__reduce__": lambda _: (copy.copy, (plain,))}
        tokenizer = copy.copy(plain)
        tokenizer.__class__ = type(type(plain).__name__, (type(plain),), methods)
        return tokenizer
