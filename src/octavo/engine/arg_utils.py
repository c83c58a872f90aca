"""One of vLLM's import paths."""

from octavo.config.arguments import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
