"""The user's `pooler_config`, under vLLM's names."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from octavo.compat.engine_args import current_pooler_config
from octavo.errors import ConfigurationError

Similarity: TypeAlias = Literal["cosine", "dot", "euclidean", "manhattan"]
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "MAX": "max", "LAST": "lasttoken"}


@dataclass(frozen=True)
class PoolerOverrides:
    """None leaves a setting to the model's files."""

    mode: PoolingMode | None
    normalizes: bool | None
    # The last step: a cross-encoder's activation, or an embedder's normalising.
    activates: bool | None
    # For requests that give none. -1 is the model's limit.
    truncate_prompt_tokens: int | None = None


def read_pooler_config(values: dict[str, Any] | None) -> PoolerOverrides:
    # `EngineArgs` keeps the keys as they were typed, because the output files of `run-batch` hold a digest of them.
    given = current_pooler_config(values or {})
    for key, value in given.items():
        if key == "pooling_type":
            if not isinstance(value, str) or value.upper() not in _MODES:
                raise _fault(key, f"one of {', '.join(_MODES)}", value)
            given[key] = _MODES[value.upper()]
        elif key == "truncate_prompt_tokens":
            if type(value) is not int or (value < 1 and value != -1):
                raise _fault(key, "a positive integer, or -1 for the model's limit", value)
        elif key not in ("normalize", "use_activation"):
            raise ConfigurationError(
                f"Octavo does not support {reprlib.repr(key)} in pooler_config. "
                "It takes pooling_type, normalize, use_activation and truncate_prompt_tokens."
            )
        elif not isinstance(value, bool):
            raise _fault(key, "true or false", value)
    return PoolerOverrides(*map(given.get, ("pooling_type", "normalize", "use_activation", "truncate_prompt_tokens")))


def _fault(key: str, expected: str, value: Any) -> ConfigurationError:
    return ConfigurationError(f"In pooler_config, {key} must be {expected}, but is {reprlib.repr(value)}.")


@dataclass(frozen=True)
class TextSettings:
    """What the files of a model that embeds or scores say of its texts, and of how two vectors compare."""

    # Goes before each text, or before the first of a pair.
    prompt: str = ""
    # Whether the prompt's tokens are pooled.
    includes_prompt: bool = True
    lowers_case: bool = False
    # A decoder that classifies reads the last token that is not this one.
    padding_id: int | None = None
    similarity: Similarity = "cosine"
