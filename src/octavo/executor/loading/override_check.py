"""Refuses an entry of `hf_overrides` that has no effect, by describing the model again without it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from octavo.checkpoints.checkpoint import FoundModel
from octavo.checkpoints.overrides import override
from octavo.common.suggestions import did_you_mean
from octavo.errors import ConfigurationError
from octavo.models.pooling.pooler import PoolerSpec

Config = dict[str, Any]
Path = tuple[str, ...]

# These act outside the description of the layers.
_GENERAL_KEYS = ("architectures", "model_type", "auto_map", "dtype", "torch_dtype")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_EMBEDDER_KEYS = ("is_matryoshka", "matryoshka_dimensions")
_CLASSIFIER_KEYS = (
    *("num_labels", "id2label", "label2id", "problem_type", "pad_token_id"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
# To suggest, although many configs leave them out.
_USUAL_KEYS = (
    *("rope_theta", "rope_scaling", "rope_parameters", "rope_type", "factor", "original_max_position_embeddings"),
    *("max_position_embeddings", "sliding_window", "layer_types", "text_config"),
)
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern")


def check_overrides(
    overrides: Config, model: FoundModel, pooler: PoolerSpec | None, describe: Callable[[Config], object]
) -> None:
    """`describe` gives all that a config says of the model's layers."""
    if not overrides:
        return
    stored, others = model.stored_config, _other_keys(model, pooler)
    known = {*others, *_USUAL_KEYS, *_all_keys(stored)}

    def outline(changes: Config) -> object:
        try:
            return _plain(describe(override(stored, changes)))
        except Exception:  # Whatever a changed value breaks, it is read. A config class may raise anything.
            return None

    actual = outline(overrides)
    for path, value in _entries(overrides):
        if path[-1] in others or _is_so_already(stored, overrides, path, value, known):
            continue
        # A value that equals the default is in force too, so others are tried as well.
        if all(outline(_with(overrides, path, other)) == actual for other in (..., *_other_values(value))):
            raise ConfigurationError(
                f"In hf_overrides, {'.'.join(map(str, path))} has no effect on {model.source.name}."
                f"{_hint(str(path[-1]), known, stored)}"
            )


def _other_keys(model: FoundModel, pooler: PoolerSpec | None) -> tuple[str, ...]:
    keys: tuple[str, ...] = _GENERAL_KEYS if "gguf" in model.scheme_names else _GENERAL_KEYS + _QUANTIZATION_KEYS
    if pooler is None:
        return (*keys, "eos_token_id")
    return keys + (_CLASSIFIER_KEYS if pooler.is_cross_encoder else _EMBEDDER_KEYS)


def _entries(values: Config, parent: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in values.items():
        is_section = key in ("text_config", "vision_config", "rope_scaling", "rope_parameters") or parent
        if is_section and isinstance(value, dict) and value and key not in _QUANTIZATION_KEYS + _CLASSIFIER_KEYS:
            yield from _entries(value, (*parent, key))
        else:
            yield (*parent, key), value


def _is_so_already(stored: Config, overrides: Config, path: Path, value: Any, known: Collection[str]) -> bool:
    if value is None or value in ([], {}):
        return path[-1] in known or not did_you_mean(str(path[-1]), known)
    if path[-1] == "type" and value == _find(overrides, (*path[:-1], "rope_type")):
        return True
    return value in (_find(stored, path), _find(stored, ("text_config", *path)))


def _other_values(value: Any) -> tuple[Any, ...]:
    if isinstance(value, bool):
        return (not value,)
    if isinstance(value, int | float):
        return (1, 1024 * (value + 1))
    return (f"not {value}",) if isinstance(value, str) else ()


def _hint(key: str, known: Collection[str], stored: Config) -> str:
    if key in _WINDOW_KEYS and "layer_types" in _all_keys(stored):
        return " Its layer_types and use_sliding_window say which layers have a window. Override those too, or drop it."
    suggestion = "" if key in known else did_you_mean(key, known)
    return suggestion or " The model does not read it, or another setting comes first. Drop it."


def _find(values: Any, path: Path) -> Any:
    for key in path:
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _with(values: Config, path: Path, value: Any) -> Config:
    """A copy with that entry changed, or left out for an ellipsis."""
    key, *rest = path
    if rest:
        value = _with(values[key], tuple(rest), value) or ...
    return {name: entry for name, entry in {**values, key: value}.items() if entry is not ...}


def _all_keys(values: Config) -> set[str]:
    return {str(key) for key in values}.union(*(_all_keys(part) for part in values.values() if isinstance(part, dict)))


def _plain(value: Any) -> Any:
    """A form that compares by content."""
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value
