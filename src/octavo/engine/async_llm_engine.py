"""One of vLLM's import paths."""

from octavo.async_llm_engine import AsyncLLMEngine
from octavo.config.arguments import AsyncEngineArgs

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine"]
