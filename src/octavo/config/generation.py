"""What generation_config.json says of end tokens, of suppressed tokens and of default sampling."""

from __future__ import annotations

from typing import Any

from octavo.common.suggestions import did_you_mean
from octavo.config.arguments import EngineArgs
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError, ConfigurationError, InvalidRequestError
from octavo.sampling_params import SamplingParams

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def end_token_ids(source: ModelSource, vocabulary_size: int) -> frozenset[int]:
    found: set[int] = set()
    entries = [values.get("eos_token_id") for values in (source.config, source.generation_config)]
    if entries == [None, None] and isinstance(text := source.config.get("text_config"), dict):
        entries = [text.get("eos_token_id")]
    for entry in entries:
        # Some configs hold -1, or an id that the model cannot produce.
        candidates = entry if isinstance(entry, list) else [entry]
        found.update(token for token in candidates if isinstance(token, int) and 0 <= token < vocabulary_size)
    return frozenset(found)


def suppressed_token_ids(source: ModelSource, vocabulary_size: int) -> tuple[int, ...]:
    """The tokens that the model's makers never let it sample."""
    listed = source.generation_config.get("suppress_tokens") or []
    if not isinstance(listed, list) or not all(type(token) is int for token in listed):
        raise CheckpointError(
            f"In the generation config of {source.name}, suppress_tokens must be a list of token ids."
        )
    return tuple(token for token in listed if 0 <= token < vocabulary_size)


def apply_arguments(stored: dict[str, Any], arguments: EngineArgs) -> dict[str, Any]:
    """A generation config as `generation_config="vllm"` and `override_generation_config` leave it."""
    if arguments.generation_config == "vllm":
        stored = {name: value for name, value in stored.items() if name not in _SAMPLING_NAMES}
    overrides = arguments.override_generation_config or {}
    known = [*_SAMPLING_NAMES, "eos_token_id", "suppress_tokens"]
    for name in overrides:
        if name not in known:
            raise ConfigurationError(
                f"override_generation_config takes {', '.join(known)}, and not {name!r}."
                f"{did_you_mean(str(name), known)}"
            )
    try:
        SamplingParams(**_sampling_values(overrides))
    except InvalidRequestError as error:
        raise ConfigurationError(f"In override_generation_config, {error}") from None
    return stored | overrides


def _sampling_values(stored: dict[str, Any]) -> dict[str, Any]:
    return {ours: stored[theirs] for theirs, ours in _SAMPLING_NAMES.items() if stored.get(theirs) is not None}


def default_sampling(source: ModelSource) -> dict[str, Any]:
    defaults = _sampling_values(source.generation_config)
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise CheckpointError(f"In the generation_config.json of {source.name}, {error}") from None
    return defaults
