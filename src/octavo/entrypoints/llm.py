"""One of vLLM's import paths."""

from octavo.llm import LLM

__all__ = ["LLM"]
