"""Reads the several shapes in which `LLM` takes its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from octavo.errors import InvalidRequestError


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


def progress_bar(use_tqdm: bool | Callable[..., Any], total: int, title: str) -> Any:
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    options: dict[str, Any] = {} if use_tqdm and total else {"disable": True}
    return make_bar(total=total, desc=title, unit="prompt", dynamic_ncols=True, **options)
