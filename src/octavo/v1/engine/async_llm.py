"""One of vLLM's import paths."""

from octavo.engine.async_llm_engine import AsyncLLMEngine as AsyncLLM

__all__ = ["AsyncLLM"]
