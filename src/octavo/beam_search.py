"""What a beam search gives back."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.outputs import FinishReason, SampleLogprobs

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]


@dataclass
class BeamSearchSequence:
    """One beam. As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    # For each new token, the candidates at its position.
    logprobs: SampleLogprobs
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    """A prompt's beams, best first."""

    sequences: list[BeamSearchSequence]
