"""How one request is sampled, and when it stops."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any

from octavo.errors import InvalidRequestError

_INT32_MAX = 2**31 - 1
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
class SamplingParams:
    """Sampling settings. The engine copies them when a request is added.

    Attributes:
        n: How many completions to make.
        presence_penalty: Subtracted from the logit of each token that was generated before; -2 to 2.
        frequency_penalty: The same, once for each time that the token was generated; -2 to 2.
        repetition_penalty: Above 1, discourages the tokens of the prompt and of the output.
        temperature: 0 to 2. 0 takes the likeliest token; other values below 0.01 count as 0.01.
        top_p: Keep the likeliest tokens whose probabilities add up to this.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        min_p: Drop the tokens that are less likely than this share of the likeliest one.
        seed: Makes the result repeatable; None or -1 draws one from the engine's seed.
        stop: Strings that end the output. Always a list after construction.
        stop_token_ids: Tokens that end the output. Always a list after construction.
        ignore_eos: Go on past the model's end tokens. `stop_token_ids` still apply.
        max_tokens: The most tokens in a completion; None runs to the end of the context.
        min_tokens: Nothing stops the output before it has this many tokens.
        logprobs: Report each token's logprob, with this many of the likeliest; -1 for all.
        detokenize: Whether to make text as well as token ids.
        skip_special_tokens: Leave special tokens out of the text.
        include_stop_str_in_output: Keep the stop string, or the stop token's text, in the text.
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
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self.n = _integer("n", self.n, 1, _MAX_SEQUENCES)
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _positive("repetition_penalty", self.repetition_penalty, math.inf)
        self.temperature = _number("temperature", self.temperature, 0, 2)
        if self.temperature > 0:
            self.temperature = max(self.temperature, _LOWEST_TEMPERATURE)
        self.top_p = _positive("top_p", self.top_p, 1)
        self.top_k = _integer("top_k", self.top_k, -1, _INT32_MAX)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = _integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.logprobs is not None:
            self.logprobs = _integer("logprobs", self.logprobs, -1, _INT32_MAX)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(getattr(self, name), bool):
                raise _refusal(name, "true or false", getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _refusal("output_kind", "a RequestOutputKind", self.output_kind)
        self._check_stops()

    def _check_stops(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, 1, _INT64_MAX)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0, _INT32_MAX)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

        self.stop_token_ids = [
            _integer("stop_token_ids", token_id, 0, _INT32_MAX)
            for token_id in _items("stop_token_ids", self.stop_token_ids, "a list of token ids")
        ]
        expected = "a string or a list of strings, none of them empty"
        self.stop = [self.stop] if isinstance(self.stop, str) else _items("stop", self.stop, expected)
        for text in self.stop:
            if not isinstance(text, str) or not text:
                raise _refusal("stop", expected, text)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need text. Set detokenize=True, or drop stop.", "stop")

    def clone(self) -> SamplingParams:
        """An independent copy. It is validated again, since the fields may have been changed."""
        return dataclasses.replace(self)

    @classmethod
    def from_optional(cls, **values: Any) -> SamplingParams:
        """Like the constructor, but None selects a field's default. `max_tokens=None` keeps its meaning."""
        return cls(**{name: v for name, v in values.items() if v is not None or name == "max_tokens"})


def _refusal(name: str, expected: str, value: object) -> InvalidRequestError:
    # Python refuses to print an integer of thousands of digits.
    try:
        shown = reprlib.repr(value)
    except ValueError:
        shown = "a huge number"
    return InvalidRequestError(f"{name} must be {expected}, but is {shown}.", name)


def _integer(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _refusal(name, "an integer", value)
    if int(value) < lowest:
        raise _refusal(name, f"at least {lowest}", value)
    if int(value) > highest:
        raise _refusal(name, f"at most {highest}", value)
    return int(value)


def _finite(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= 1e38:  # type: ignore[operator]
        return float(value)
    raise _refusal(name, "a finite number", value)


def _number(name: str, value: object, lowest: float, highest: float) -> float:
    number = _finite(name, value)
    if not lowest <= number <= highest:
        raise _refusal(name, f"from {lowest} to {highest}", value)
    return number


def _positive(name: str, value: object, highest: float) -> float:
    number = _finite(name, value)
    if not 0 < number <= highest:
        raise _refusal(name, "above 0" if highest == math.inf else f"above 0 and at most {highest}", value)
    return number


def _items(name: str, value: object, expected: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _refusal(name, expected, value)
    return list(value)
