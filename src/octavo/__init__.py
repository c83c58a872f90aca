"""Octavo: an inference and serving engine for large language models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.common.version import __version__, __version_tuple__
    from octavo.config.arguments import AsyncEngineArgs, EngineArgs
    from octavo.engine.async_llm import AsyncLLM
    from octavo.engine.async_llm_engine import AsyncLLMEngine
    from octavo.engine.llm_engine import LLMEngine
    from octavo.entrypoints.llm import LLM
    from octavo.inputs import PromptType, TextPrompt, TokensPrompt
    from octavo.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from octavo.pooling_params import PoolingParams
    from octavo.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "__version_tuple__",
]

# Imported on first use, so that `import octavo` is instant.
_MODULE_OF = {
    "LLM": "entrypoints.llm",
    "AsyncEngineArgs": "config.arguments",
    "AsyncLLM": "engine.async_llm",
    "AsyncLLMEngine": "engine.async_llm_engine",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "EngineArgs": "config.arguments",
    "LLMEngine": "engine.llm_engine",
    "PoolingOutput": "outputs",
    "PoolingParams": "pooling_params",
    "PoolingRequestOutput": "outputs",
    "PromptType": "inputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
    "__version__": "common.version",
    "__version_tuple__": "common.version",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"octavo.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
