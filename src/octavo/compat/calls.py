"""The old ways to call `LLM` and the engines."""

from __future__ import annotations

import copy
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from octavo.errors import ConfigurationError, InvalidRequestError

T = TypeVar("T")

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


def pair_with_token_ids(texts: Sequence[Any] | None, batch: Sequence[Any]) -> list[dict[str, Any]]:
    """The prompts that `generate(prompts, prompt_token_ids=batch)` stands for."""
    texts = [None] * len(batch) if texts is None else texts
    if len(texts) != len(batch):
        raise InvalidRequestError(
            f"There are {len(texts)} prompts but {len(batch)} prompt_token_ids. Give only one of the two.",
            "prompt_token_ids",
        )
    return [{"prompt": text, "prompt_token_ids": token_ids} for text, token_ids in zip(texts, batch, strict=True)]


def prompt_or_inputs(prompt: T | None, inputs: T | None) -> T:
    """`inputs` is the old name of `prompt`."""
    given = [value for value in (prompt, inputs) if value is not None]
    if len(given) != 1:
        raise InvalidRequestError("Give the prompt once, as prompt or as inputs.", "prompt")
    return given[0]


def awaitable_copy(plain: Any) -> Any:
    """A tokenizer that may also be awaited, because `get_tokenizer` used to be a coroutine."""

    def give_plain(_: object) -> Generator[None, None, Any]:
        yield from ()
        return plain

    # The subclass has no importable name, so a copy or a pickle is of the plain tokenizer.
    methods = {"__await__": give_plain, "__reduce__": lambda _: (copy.copy, (plain,))}
    tokenizer = copy.copy(plain)
    tokenizer.__class__ = type(type(plain).__name__, (type(plain),), methods)
    return tokenizer
