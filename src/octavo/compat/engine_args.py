"""vLLM's arguments and flags, from 0.5 on, that are not Octavo's own, and what becomes of each."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from octavo.common.logs import logger
from octavo.common.suggestions import did_you_mean
from octavo.compat.noted_args import INTERNAL, NOTED
from octavo.compat.old_name import OldName
from octavo.compat.refused_args import REFUSED
from octavo.errors import ConfigurationError


def _rope_scaling(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigurationError(f"rope_scaling must be a dict, but is {reprlib.repr(value)}.")
    return {"hf_overrides": {"rope_scaling": value}}


def _rope_theta(value: Any) -> dict[str, Any]:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigurationError(f"rope_theta must be a number above 0, but is {reprlib.repr(value)}.")
    return {"hf_overrides": {"rope_theta": value}}


def _settings(name: str, value: Any) -> Mapping[str, Any]:
    settings = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    if settings is None:
        raise ConfigurationError(f"{name} must be a dict, but is {reprlib.repr(value)}.")
    return settings


def _attention_config(value: Any) -> dict[str, Any]:
    settings = dict(_settings("attention_config", value))
    backend = settings.pop("backend", None)
    if others := [key for key, item in settings.items() if item is not None]:
        logger.info("of attention_config, %s has no effect: %s", reprlib.repr(others), INTERNAL.note)
    return {} if backend is None else {"attention_backend": backend}


def _speculative(key: str, value: Any) -> dict[str, Any]:
    return {"speculative_config": {key: value}}


def _runner(name: str, value: Any) -> dict[str, Any]:
    if value not in ("generate", "embed", "embedding", "score", "classify"):
        raise ConfigurationError(
            f"Octavo does not support {name}={reprlib.repr(value)}. It generates, embeds and scores."
        )
    return {"runner": "generate" if value == "generate" else "pooling"}


def _structured_outputs_config(value: Any) -> dict[str, Any]:
    settings = _settings("structured_outputs_config", value)
    return {key if key == "reasoning_parser" else f"guided_decoding_{key}": item for key, item in settings.items()}


_SPECULATIVE_KEYS = {
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_max_model_len": "max_model_len",
    "speculative_model": "model",
    "speculative_model_quantization": "quantization",
}

OLD_NAMES: dict[str, OldName] = {
    "attention_config": OldName(rename=_attention_config, aliases=("-ac",)),
    "device_memory_utilization": OldName(rename=lambda value: {"gpu_memory_utilization": value}),
    "kv_cache_memory": OldName(rename=lambda value: {"kv_cache_memory_bytes": value}),
    "disable_mm_preprocessor_cache": OldName(
        rename=lambda value: {"mm_processor_cache_gb": 0}, neutral=(False,), takes_value=False
    ),
    "worker_use_ray": OldName(
        rename=lambda value: {"distributed_executor_backend": "ray"}, neutral=(False,), takes_value=False
    ),
    "data_parallel_backend": OldName(rename=lambda value: {"distributed_executor_backend": value}, neutral=("mp",)),
    **{name: OldName(rename=partial(_speculative, key)) for name, key in _SPECULATIVE_KEYS.items()},
    "task": OldName(rename=partial(_runner, "task"), neutral=("auto",)),
    "convert": OldName(rename=partial(_runner, "convert"), neutral=("auto", "none")),
    "override_pooler_config": OldName(rename=lambda value: {"pooler_config": value}),
    "rope_scaling": OldName(rename=_rope_scaling),
    "rope_theta": OldName(rename=_rope_theta),
    "structured_outputs_config": OldName(rename=_structured_outputs_config),
    **NOTED,
    **REFUSED,
}
# The names that a script's own namespace may give to `EngineArgs`.
ENGINE_NAMES = frozenset(name for name, entry in OLD_NAMES.items() if not entry.is_server_only)
_POOLER_KEYS = {"seq_pooling_type": "pooling_type", "activation": "use_activation", "softmax": "use_activation"}


def resolve(values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The same settings under `known` names alone. Logs the notes, and raises `ConfigurationError`."""
    resolved = {name: value for name, value in values.items() if name in known}
    for name, value in values.items():
        if name in known:
            continue
        entry = OLD_NAMES.get(name)
        if entry is None:
            raise ConfigurationError(f"There is no argument {name}.{did_you_mean(name, [*known, *OLD_NAMES])}")
        if value is None or value in entry.neutral:
            continue
        if entry.rename is not None:
            for new_name, new_value in resolve(entry.rename(value), known).items():
                resolved[new_name] = _merge(resolved.get(new_name), new_value, name, new_name)
        elif entry.note:
            logger.info("%s has no effect: %s", name, entry.note)
        else:
            raise ConfigurationError(f"Octavo does not support {name}={reprlib.repr(value)}. {entry.refusal}")
    if isinstance(speculation := resolved.get("speculative_config"), dict):
        resolved["speculative_config"] = _current_speculative_config(speculation)
    return resolved


def current_pooler_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings with one key for each. Keys whose value is None are left out."""
    given = {key: value for key, value in config.items() if value is not None}
    for synonym, key in _POOLER_KEYS.items():
        if synonym in given:
            value = given.pop(synonym)
            if str(given.setdefault(key, value)).upper() != str(value).upper():
                raise ConfigurationError(f"In pooler_config, {key} and {synonym} mean the same, but differ. Give one.")
    return given


def _current_speculative_config(config: dict[str, Any]) -> dict[str, Any]:
    """Old versions chose n-gram look-up by naming it as the draft model, in brackets."""
    if config.get("model") in ("ngram", "[ngram]"):
        config = config | {"model": None, "method": config.get("method") or "ngram"}
    return config | {"method": "ngram"} if config.get("method") == "[ngram]" else config


def _merge(present: Any, added: Any, old_name: str, new_name: str) -> Any:
    if present is None or present == added:
        return added
    are_dicts = isinstance(present, dict) and isinstance(added, dict)
    if are_dicts and all(present.get(key, value) == value for key, value in added.items()):
        return present | added
    raise ConfigurationError(f"{old_name} and {new_name} set the same thing, and disagree. Give only {new_name}.")
