"""The settings of a beam search."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.common import checks
from octavo.compat.constructors import refuses_keywords
from octavo.errors import InvalidRequestError


@refuses_keywords(allowed_token_ids="Use generate, with best_of.", watermarking="Leave it out.")
@dataclass
class BeamSearchParams:
    """Beams are ranked by their cumulative logprob, divided by their length to the power `length_penalty`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    # As in vLLM, beams follow the model's own logprobs, which no temperature changes.
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.beam_width = checks.integer("beam_width", self.beam_width, 1, 1024)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1, checks.INT32_MAX)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -20, 20)
        checks.flags(self, "ignore_eos", "include_stop_str_in_output", "skip_special_tokens")
        if self.structured_outputs is not None:
            raise InvalidRequestError(
                "A beam search takes no structured_outputs. Use generate, with best_of.", "structured_outputs"
            )
