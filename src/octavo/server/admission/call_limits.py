"""The limits on a call's counts and lists, whose cost the body's size does not show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from octavo.errors import InvalidRequestError
from octavo.server.admission.limits import Limits

# A call with more is prepared apart from the quick ones.
FEW_PROMPTS = 32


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
