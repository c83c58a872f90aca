"""How one request is sampled, and when it stops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, TypeAlias

from octavo.common import checks
from octavo.common.checks import INT32_MAX
from octavo.compat.constructors import translates_keywords
from octavo.compat.sampling_params import GuidedDecodingFields, OldSamplingAttributes, sampling_keywords
from octavo.errors import InvalidRequestError
from octavo.sampling_params.beam import BeamSearchParams
from octavo.sampling_params.structured import ReasoningSpan, StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "ReasoningSpan",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

# (output ids, logits) -> logits, or (prompt ids, output ids, logits) -> logits, over a tensor of one row.
LogitsProcessor: TypeAlias = Callable[..., Any]

_MAX_BIAS = 100
_INT64_MAX = 2**63 - 1
_MAX_SEQUENCES = 16384
# Dividing by less can overflow the logits.
_LOWEST_TEMPERATURE = 0.01


class RequestOutputKind(Enum):
    """What each output of a running request holds."""

    # Everything so far.
    CUMULATIVE = 0
    # What is new since the last output.
    DELTA = 1
    # Everything, once, when the request has finished.
    FINAL_ONLY = 2


@dataclass
class GuidedDecodingParams(GuidedDecodingFields, StructuredOutputsParams):
    """The old name of `StructuredOutputsParams`."""


@translates_keywords(sampling_keywords)
@dataclass
class SamplingParams(OldSamplingAttributes):
    """Sampling settings. The engine copies them when a request is added.

    Attributes:
        n: How many completions to make.
        presence_penalty: Subtracted from the logit of each token that was generated before; -2 to 2.
        frequency_penalty: The same, once for each time that the token was generated; -2 to 2.
        repetition_penalty: Above 1, discourages the tokens of the prompt and of the output.
        temperature: 0 to 2. 0 takes the likeliest token; other values below 0.01 count as 0.01.
        top_p: Keep the likeliest tokens whose probabilities add up to this.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        min_p: Drop the tokens that are less likely than this fraction of the likeliest one.
        seed: Makes the result repeatable; None or -1 derives one from the engine's seed.
        stop: Strings that end the output. Always a list after construction.
        stop_token_ids: Tokens that end the output. Always a list after construction.
        ignore_eos: Go on past the model's end tokens. `stop_token_ids` still apply.
        max_tokens: The most tokens in a completion; None runs to the end of the context.
        min_tokens: Nothing stops the output before it has this many tokens.
        logprobs: Report each token's logprob, with this many of the likeliest; -1 for all.
        detokenize: Whether to make text as well as token ids.
        skip_special_tokens: Leave special tokens out of the text.
        include_stop_str_in_output: Keep the stop string, or the stop token's text, in the text.
        spaces_between_special_tokens: As in vLLM, it matters only to tokenizers that join tokens with spaces.
        best_of: Make this many completions, and return the `n` with the highest cumulative logprob at the end.
        prompt_logprobs: Like `logprobs`, for the prompt's tokens. With it, `max_tokens` may be 0.
        logit_bias: Added to the logits of these tokens; cut to -100 to 100.
        allowed_token_ids: No other token is made.
        bad_words: These are not made, in the spelling that the tokenizer gives them, with or without a space before.
        logits_processors: Functions that change the logits before all else. One that raises ends its request.
        structured_outputs: A schema, pattern, choice or grammar that the output obeys.
        thinking_token_budget: After this many tokens of reasoning the model must end it; None or -1 for no limit.
        penalty_last_n: The three penalties count only this many of the last tokens, the prompt's among them.
        truncate_prompt_tokens: Keep only this many of the prompt's last tokens; -1 for as many as fit.
        extra_args: Kept for the caller's own use.
        output_kind: What each output of a streamed request holds.
    """

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    _: KW_ONLY
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    spaces_between_special_tokens: bool = True
    best_of: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logits_processors: list[LogitsProcessor] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    penalty_last_n: int | None = None
    truncate_prompt_tokens: int | None = None
    extra_args: dict[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self.n = checks.integer("n", self.n, 1, _MAX_SEQUENCES)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty, math.inf)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        if self.temperature > 0:
            self.temperature = max(self.temperature, _LOWEST_TEMPERATURE)
        self.top_p = checks.positive("top_p", self.top_p, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1, INT32_MAX)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1, _INT64_MAX)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.penalty_last_n is not None:
            self.penalty_last_n = checks.integer("penalty_last_n", self.penalty_last_n, 0, INT32_MAX)
        if self.best_of is not None:
            self.best_of = checks.integer("best_of", self.best_of, self.n, _MAX_SEQUENCES)
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), -1, INT32_MAX))
        if self.truncate_prompt_tokens == 0:
            raise checks.refusal("truncate_prompt_tokens", "at least 1, or -1", 0)
        checks.flags(self, "ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output")
        checks.flags(self, "spaces_between_special_tokens")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.refusal("output_kind", "a RequestOutputKind", self.output_kind)
        self._check_stops()
        self._check_constraints()

    def _check_stops(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checks.integer(
                "max_tokens", self.max_tokens, int(self.prompt_logprobs is None), _INT64_MAX
            )
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, INT32_MAX)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

        self.stop_token_ids = checks.token_ids("stop_token_ids", self.stop_token_ids)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = checks.strings("stop", stop, "a string or a list of strings, none of them empty")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need text. Set detokenize=True, or drop stop.", "stop")

    def _check_constraints(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise checks.refusal("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
            # In JSON the keys are strings.
            keys = [int(key) if _is_short_number(key) else key for key in self.logit_bias]
            biases = (min(_MAX_BIAS, max(-_MAX_BIAS, _bias(value))) for value in self.logit_bias.values())
            self.logit_bias = dict(zip(checks.token_ids("logit_bias", keys), biases, strict=True))
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refusal("allowed_token_ids", "at least one token id", [])
        self.bad_words = checks.strings("bad_words", self.bad_words)
        if self.logits_processors is not None:
            self.logits_processors = checks.items("logits_processors", self.logits_processors, "a list of functions")
            if not all(map(callable, self.logits_processors)):
                raise checks.refusal("logits_processors", "a list of functions", self.logits_processors)

        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                raise checks.refusal("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
            self.structured_outputs = dataclasses.replace(self.structured_outputs)

    def clone(self) -> SamplingParams:
        """An independent copy. It is validated again, since the fields may have been changed."""
        return dataclasses.replace(self)

    @classmethod
    def from_optional(cls, **values: Any) -> SamplingParams:
        """Like the constructor, but None selects a field's default. `max_tokens=None` keeps its meaning."""
        return cls(**{name: v for name, v in values.items() if v is not None or name == "max_tokens"})


def _is_short_number(key: object) -> bool:
    return isinstance(key, str) and len(key) < 20 and key.removeprefix("-").isdecimal()


def _bias(value: object) -> float:
    return float(value) if value in (math.inf, -math.inf) else checks.finite("logit_bias", value)
