"""The names that vLLM's `SamplingParams` and its constraints have or had, and that Octavo's lack."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from octavo.common import checks
from octavo.common.suggestions import did_you_mean
from octavo.errors import InvalidRequestError

T = TypeVar("T")

_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object")
_GUIDED_OPTIONS = {
    "guided_decoding_backend": "backend",
    **{f"guided_{key}": key for key in (*_CONSTRAINTS, "whitespace_pattern")},
}
# For each field: the values besides None that change no result, and what to do instead.
_OTHER_FIELDS: dict[str, tuple[tuple[object, ...], str]] = {
    **dict.fromkeys(("use_beam_search", "early_stopping"), ((False,), "Call LLM.beam_search.")),
    "length_penalty": ((1,), "Call LLM.beam_search."),
    **dict.fromkeys(("skip_clone", "flat_logprobs"), ((False, True), "")),
    **dict.fromkeys(("skip_reading_prefix_cache", "watermarking"), ((False,), "Leave it out.")),
    "stream_interval": ((1,), "Leave it out."),
    "routed_experts_prompt_start": ((0,), "Leave it out."),
    **dict.fromkeys(("logprob_token_ids", "prompt_logprob_token_ids"), ((), "Ask for logprobs=-1.")),
    **dict.fromkeys(("prompt_logprob_start", "trace_decode_token_ids"), ((), "Leave it out.")),
    "repetition_detection": ((), "Leave it out."),
}


def sampling_keywords(keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    if (constraint := keywords.pop("guided_decoding", None)) is not None:
        if keywords.get("structured_outputs") is not None:
            raise InvalidRequestError("Give structured_outputs or guided_decoding, not both.", "guided_decoding")
        keywords["structured_outputs"] = constraint
    for name in sorted(keywords.keys() - known):
        if name not in _OTHER_FIELDS:
            hint = did_you_mean(name, [*known, "guided_decoding"])
            raise InvalidRequestError(f"SamplingParams has no field {name}.{hint}", name)
        harmless, remedy = _OTHER_FIELDS[name]
        value = keywords.pop(name)
        if value is not None and value not in harmless:
            raise InvalidRequestError(f"Octavo does not support {name} in SamplingParams. {remedy}", name)
    return keywords


class _FieldNames:
    """Read from a class or from an instance."""

    def __get__(self, instance: object, owner: Any) -> tuple[str, ...]:
        return tuple(field.name for field in fields(owner) if field.init)


class OldSamplingAttributes:
    structured_outputs: Any
    # vLLM's class is a msgspec Struct, and libraries copy one by these names.
    __struct_fields__ = _FieldNames()

    @property
    def guided_decoding(self) -> Any:
        return self.structured_outputs

    @guided_decoding.setter
    def guided_decoding(self, constraint: Any) -> None:
        self.structured_outputs = constraint


@dataclass
class GuidedDecodingFields:
    """Neither field has an effect, because llguidance enforces every constraint."""

    backend: str | None = None
    disable_fallback: bool = False

    @classmethod
    def from_optional(cls: type[T], **values: Any) -> T | None:
        """None if no constraint is given."""
        return cls(**values) if any(values.get(name) not in (None, False) for name in _CONSTRAINTS) else None


def read_guided_options(guided_options_request: object) -> dict[str, Any]:
    """The same constraint as keywords of `GuidedDecodingParams`."""
    given = checks.options("guided_options_request", guided_options_request, _GUIDED_OPTIONS)
    return {_GUIDED_OPTIONS[key]: value for key, value in given.items()}
