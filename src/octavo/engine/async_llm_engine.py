"""`AsyncLLM` with the further methods that vLLM's asynchronous engine has, or had."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from octavo.compat.calls import awaitable_copy
from octavo.config.arguments import AsyncEngineArgs
from octavo.engine.async_llm import AsyncLLM
from octavo.engine.description import EngineDescription, ModelConfig
from octavo.errors import EngineDeadError

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine"]


class AsyncLLMEngine(AsyncLLM):
    """Make one with `from_engine_args`."""

    @cached_property
    def engine(self) -> EngineDescription:
        return EngineDescription(self._input_processor)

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
        return awaitable_copy(self.engine.get_tokenizer())
