"""How metrics learn what the engine does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from octavo.engine.input_processor import Request
from octavo.outputs import FinishReason, RequestStateStats


@dataclass(slots=True)
class StepRecord:
    # These count the requests whose first token came in this step. `prompt_tokens` includes the cached tokens.
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    # Seconds from arrival, for those requests.
    first_token_latencies: list[float] = field(default_factory=list)
    # Seconds since its last token, for each other sequence that advanced.
    token_gaps: list[float] = field(default_factory=list)
    # For each sequence that had draft tokens: how many it had, and how many were accepted.
    drafts: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True)
class RequestRecord:
    request: Request
    metrics: RequestStateStats
    cached_prompt_tokens: int
    # The finish reason and the token count of each sequence.
    completions: list[tuple[FinishReason, int]]


class EngineObserver(Protocol):
    """Called on the engine's thread, so it must be quick."""

    def step_ended(self, record: StepRecord) -> None:
        """For each step that made a token."""

    def request_ended(self, record: RequestRecord) -> None:
        """For each request, aborted and failed ones too."""
