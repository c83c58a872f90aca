"""Refuses a job that the model cannot do, and says what it can."""

from __future__ import annotations

from octavo.config.settings import EngineConfig
from octavo.errors import InvalidRequestError

_JOBS = {
    "generate": ("generate text", "/v1/chat/completions, /v1/completions, LLM.generate"),
    "embed": ("embed texts", "/v1/embeddings, LLM.embed"),
    "score": ("score pairs of texts", "/v1/rerank, /score, LLM.score"),
}


def require_task(config: EngineConfig, task: str) -> None:
    if task not in config.tasks:
        able = " and ".join("{} ({})".format(*_JOBS[own]) for own in config.tasks)
        raise InvalidRequestError(f"This model cannot {_JOBS[task][0]}. It can {able}.", "model")
