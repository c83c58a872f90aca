"""One of vLLM's import paths."""

from octavo.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
