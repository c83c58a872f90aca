"""Reads the several shapes in which `LLM` takes its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from octavo.errors import ConfigurationError, InvalidRequestError

# The arguments after `model`, as vLLM took them by position.
_POSITIONAL_NAMES = (
    "tokenizer",
    "tokenizer_mode",
    "skip_tokenizer_init",
    "trust_remote_code",
    "tensor_parallel_size",
    "dtype",
    "quantization",
    "revision",
    "tokenizer_revision",
    "seed",
    "gpu_memory_utilization",
    "swap_space",
)


def as_batch(value: Any, part_type: type) -> list[Any]:
    """`value` as a list of inputs. A list whose items are of `part_type` is itself one input."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    items = list(value)
    return [items] if items and isinstance(items[0], part_type) else items


def one_for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(
            f"There are {count} prompts but {len(value)} {name}. Give one for all, or one for each.", name
        )
    return value


def pair_with_token_ids(prompts: Any, prompt_token_ids: Any) -> list[dict[str, Any]]:
    batch = as_batch(prompt_token_ids, Integral)
    texts = [None] * len(batch) if prompts is None else as_batch(prompts, Integral)
    if len(texts) != len(batch):
        raise InvalidRequestError(
            f"There are {len(texts)} prompts but {len(batch)} prompt_token_ids. Give only one of the two.",
            "prompt_token_ids",
        )
    return [{"prompt": text, "prompt_token_ids": token_ids} for text, token_ids in zip(texts, batch, strict=True)]


def name_positional(values: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = list(_POSITIONAL_NAMES)
    # Later versions have a path where the earlier ones have a number.
    if len(values) > 4 and isinstance(values[4], str):
        names.insert(4, "allowed_local_media_path")
    if len(values) > len(names):
        raise ConfigurationError(f"Give LLM's arguments after {names[-1]} by name.")
    named = dict(zip(names, values, strict=False))
    if repeated := sorted(named.keys() & keywords.keys()):
        raise ConfigurationError(f"{repeated[0]} is given twice, by position and by name.")
    return named | keywords
