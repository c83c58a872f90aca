"""What a request gives back."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from octavo.compat.outputs import OldPoolingOutput, OldRequestMetrics

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Logprob:
    """One token's logprob and rank in the model's own distribution, before any penalty or temperature."""

    logprob: float
    # 1 for the likeliest token.
    rank: int | None = None
    decoded_token: str | None = None


# For each position: the chosen token first, then the likeliest ones, best first.
SampleLogprobs: TypeAlias = list[dict[int, Logprob]]
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]


@dataclass
class RequestStateStats(OldRequestMetrics):
    """A request's timing. Fields that end in `_ts` are on `time.monotonic`'s clock, and 0 until then."""

    num_generation_tokens: int = 0
    # On `time.time`'s clock.
    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    # Seconds from arrival to the first token.
    first_token_latency: float = 0.0
    num_preemptions: int = 0
    # On `time.time`'s clock. None until the request has finished.
    finished_time: float | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` completions, or in a stream of deltas its newest part."""

    index: int
    text: str
    token_ids: list[int]
    # Of the whole completion so far. None unless logprobs were asked for.
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    finish_reason: FinishReason | None = None
    # The stop string or stop token id that ended it; None for the model's own end token.
    # With the finish reason "error", the error's message.
    stop_reason: int | str | None = None
    lora_request: object = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A request's result, or its progress."""

    request_id: str
    # None if the prompt was given as token ids.
    prompt: str | None
    prompt_token_ids: list[int]
    # None for the first token. In a stream of deltas, only the first output has them.
    prompt_logprobs: PromptLogprobs | None
    # In order of index. A delta holds only the completions that have changed.
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestStateStats | None = None
    lora_request: object = None
    _: KW_ONLY
    # How many of the prompt's tokens came from the prefix cache.
    num_cached_tokens: int = 0


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass(eq=False)
class PoolingOutput(OldPoolingOutput):
    # A float32 tensor on the CPU.
    data: Any


_Pooled = TypeVar("_Pooled")


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    """The result for one text, or for one pair of texts."""

    request_id: str
    outputs: _Pooled
    # As the model read them, after any truncation.
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` gives."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` gives."""
