"""One of vLLM's import paths."""

from octavo.engine.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
