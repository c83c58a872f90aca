"""Decides how an engine speculates: as `speculative_config` says, or by default."""

from __future__ import annotations

import os
import reprlib
from dataclasses import dataclass, fields

from octavo.common.suggestions import did_you_mean
from octavo.config.arguments import EngineArgs, option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError

_ONLY_FOR_NGRAMS = ("prompt_lookup_min", "prompt_lookup_max")
_ONLY_FOR_MODELS = ("model", "revision", "quantization", "draft_tensor_parallel_size")
# By method, the keys that do not apply to it.
_FOREIGN_KEYS = {"ngram": _ONLY_FOR_MODELS, "draft_model": _ONLY_FOR_NGRAMS, "mtp": _ONLY_FOR_NGRAMS + _ONLY_FOR_MODELS}
# vLLM takes the model type of a head for "mtp".
_MTP_NAMES = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp", "glm4_moe_mtp", "deepseek_mtp")
_LIMITS = {"num_speculative_tokens": 64, "prompt_lookup_min": 32, "prompt_lookup_max": 32}


@dataclass
class Speculation:
    """The fields are the keys of `speculative_config`."""

    method: str = option("ngram", "ngram, mtp or draft_model.")
    num_speculative_tokens: int = option(16, "The most draft tokens for a sequence in a step.", minimum=1)
    disable_by_batch_size: int | None = option(None, "Draft nothing in a step of more sequences.", minimum=1)
    max_model_len: int | None = option(None, "Draft nothing past this length.", minimum=2)
    prompt_lookup_min: int = option(1, "The shortest n-gram to look up.", minimum=1)
    prompt_lookup_max: int = option(4, "The longest n-gram to look up.", minimum=1)
    model: str | None = option(None, "The draft model.")
    revision: str | None = option(None, "Its branch, tag or commit.")
    quantization: str | None = option(None, "Quantise it while loading.")
    draft_tensor_parallel_size: int = option(1, "It is never split.", minimum=1)


def resolve_speculation(arguments: EngineArgs, *, is_default: bool, draft_room: int) -> Speculation | None:
    """None if the engine does not speculate. The plan carries the result, so that it is decided once.

    `is_default` says whether this model and back end speculate unasked, and `draft_room` how many draft tokens the
    model's states can keep at little cost.
    """
    if arguments.speculative_config:
        return read_speculation(arguments)
    if arguments.speculation is False or not (arguments.speculation or (is_default and draft_room)):
        return None
    return Speculation(num_speculative_tokens=max(1, min(Speculation.num_speculative_tokens, draft_room)))


def read_speculation(arguments: EngineArgs) -> Speculation | None:
    """What `speculative_config` says, if it is given."""
    if not arguments.speculative_config:
        return None
    try:
        return _read(arguments)
    except ConfigurationError as error:
        raise ConfigurationError(f"In speculative_config: {error}") from None


def _read(arguments: EngineArgs) -> Speculation:
    given = {key: value for key, value in (arguments.speculative_config or {}).items() if value is not None}
    known = [entry.name for entry in fields(Speculation)]
    for key in given:
        if key not in known:
            hint = did_you_mean(str(key), known) or f" The keys are {', '.join(known)}."
            raise ConfigurationError(f"there is no key {reprlib.repr(key)}.{hint}")
    if isinstance(given.get("model"), os.PathLike):
        given["model"] = os.fspath(given["model"])
    method = given.setdefault("method", "draft_model" if "model" in given else None)
    if method is None or (method == "draft_model" and not given.get("model")):
        raise ConfigurationError('name a draft model with "model", or give "method": "ngram" or "mtp".')
    if method in _MTP_NAMES:
        method = given["method"] = "mtp"
        if given.get("model") == os.fspath(arguments.model):
            del given["model"]
    if not isinstance(method, str) or method not in _FOREIGN_KEYS:
        raise ConfigurationError(
            f"Octavo does not support the method {reprlib.repr(method)}. Use ngram, mtp or draft_model."
        )
    uses_model = method == "draft_model"
    for key in _FOREIGN_KEYS[method]:
        if key in given and (key, given[key]) != ("draft_tensor_parallel_size", 1):
            raise ConfigurationError(f"{key} does not apply to the method {method}. Drop it.")

    if method != "ngram":
        given.setdefault("num_speculative_tokens", 5 if uses_model else 3)
    speculation = Speculation(**given)
    check_fields(speculation)
    for key, limit in _LIMITS.items():
        if getattr(speculation, key) > limit:
            raise ConfigurationError(f"{key} must be at most {limit}, but is {getattr(speculation, key)}.")
    if speculation.prompt_lookup_min > speculation.prompt_lookup_max:
        if "prompt_lookup_max" in given:
            raise ConfigurationError("prompt_lookup_min must not be above prompt_lookup_max.")
        speculation.prompt_lookup_max = speculation.prompt_lookup_min
    if speculation.draft_tensor_parallel_size != 1:
        raise ConfigurationError("a draft model is never split. Drop draft_tensor_parallel_size.")
    if uses_model and arguments.uses_ranks:
        raise ConfigurationError(
            "a draft model runs in the engine's own process, which has no device when the model runs in ranks. "
            'Use "method": "ngram", or drop the parallel sizes and distributed_executor_backend.'
        )
    return speculation
