"""The limits on requests, which are flags of the command line, and the checks of a call's counts against them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from octavo.config.arguments import option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError, InvalidRequestError

# A call with more is prepared apart from the quick ones.
FEW_PROMPTS = 32


def _option_with_variable(default: int, variable: str, description: str) -> int:
    def read() -> int:
        text = os.environ.get(variable, "").strip() or str(default)
        if not text.isdecimal() or int(text) < 1:
            raise ConfigurationError(f"{variable} must be a whole number above 0, but is {text!r}.")
        return int(text)

    return field(
        default_factory=read, metadata={"help": f"{description} Default: {variable}, or {default}.", "minimum": 1}
    )


@dataclass(kw_only=True)
class Limits:
    max_body_bytes: int = option(128 * 2**20, "The largest body of a request.", minimum=1)
    client_timeout: float = option(
        60.0, "Seconds that a client may take over its headers, or stall while it sends or reads.", minimum=0.1
    )
    max_json_depth: int = option(256, "How deeply a body's lists and objects may nest.", minimum=1)
    max_json_values: int = option(
        500_000, "The most keys and values in a body. Eight integers count as one.", minimum=1
    )
    max_n: int = _option_with_variable(4096, "VLLM_MAX_N_SEQUENCES", "The largest n or best_of, up to 16384.")
    max_prompts: int = _option_with_variable(
        16384, "VLLM_MAX_COMPLETION_PROMPTS", "The most prompts, inputs or documents in a request."
    )
    max_stop_strings: int = _option_with_variable(
        256, "VLLM_MAX_STOP_STRINGS", "The most stop strings in a request, and the most stop token ids."
    )
    max_bad_words: int = _option_with_variable(1024, "VLLM_MAX_NUM_BAD_WORDS", "The most bad words in a request.")
    max_stop_len: int = option(1024, "The most characters in a stop string or a bad word.", minimum=1)
    max_num_queued_reqs: int = option(
        65536, "The most sequences that run or wait. An idle server takes any one request.", minimum=1
    )
    max_queued_bytes: int | None = option(
        None,
        "The memory for the bodies, tokens, images, grammars and replies of unfinished requests. "
        "Default: a quarter of what is free once the model has loaded, and at least 1G.",
        minimum=1,
    )

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def none(cls) -> Limits:
        """For a caller that is trusted."""
        return cls(**dict.fromkeys((entry.name for entry in fields(cls)), sys.maxsize))


def count_sequences(limits: Limits, prompt_count: int, prompt_field: str, sampling: Mapping[str, Any]) -> int:
    """How many sequences a call will run, if it may."""
    _check(prompt_count, limits.max_prompts, prompt_field, "has {} items", "--max-prompts")
    for name in ("n", "best_of"):
        _check(sampling.get(name) or 1, limits.max_n, name, "is too large", "--max-n")
    each = max(1, sampling.get("n") or 1, sampling.get("best_of") or 1)
    if prompt_count * each > (most := max(limits.max_n, limits.max_prompts)):
        raise InvalidRequestError(
            f"{prompt_count} prompts with {each} sequences each are more than the {most} that a request may have. "
            "Send fewer at once, or raise --max-n or --max-prompts.",
            "n" if each == sampling.get("n") else "best_of",
        )
    return prompt_count * each


def check_lists(limits: Limits, sampling: Mapping[str, Any], vocabulary_size: int) -> None:
    """The engine goes through these for each sequence, or for each token."""
    stop = sampling.get("stop") or ()
    for name, texts, most, flag in (
        ("stop", [stop] if isinstance(stop, str) else stop, limits.max_stop_strings, "--max-stop-strings"),
        ("bad_words", sampling.get("bad_words") or (), limits.max_bad_words, "--max-bad-words"),
    ):
        _check(len(texts), most, name, "has {} items", flag)
        longest = max(map(len, texts), default=0)
        _check(longest, limits.max_stop_len, name, "has a text of {} characters", "--max-stop-len")
    stop_ids = sampling.get("stop_token_ids") or ()
    _check(len(stop_ids), limits.max_stop_strings, "stop_token_ids", "has {} items", "--max-stop-strings")
    for name in ("allowed_token_ids", "logit_bias"):
        if len(sampling.get(name) or ()) > vocabulary_size:
            raise InvalidRequestError(
                f"`{name}` has more token ids than the vocabulary's {vocabulary_size}. Give each once.", name
            )


def _check(count: int, most: int, field: str, fault: str, flag: str) -> None:
    if count > most:
        raise InvalidRequestError(
            f"`{field}` {fault.format(count)}: the limit is {most}. Ask for less, or raise {flag}.", field
        )
