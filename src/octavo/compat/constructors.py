"""Lets a dataclass take keywords that are not its fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, TypeVar

from octavo.errors import InvalidRequestError

T = TypeVar("T")
# From the keywords of a call and the names of the fields, to keywords that are all fields.
Translate = Callable[[dict[str, Any], Collection[str]], dict[str, Any]]


def translates_keywords(translate: Translate) -> Callable[[type[T]], type[T]]:
    def decorate(cls: Any) -> Any:
        initialize, known = cls.__init__, frozenset(field.name for field in fields(cls))

        @functools.wraps(initialize)
        def initialize_translated(self: Any, *positional: Any, **keywords: Any) -> None:
            initialize(self, *positional, **translate(keywords, known))

        cls.__init__ = initialize_translated
        return cls

    return decorate


def refuses_keywords(**remedies: str) -> Callable[[type[T]], type[T]]:
    """For the fields of vLLM's class that Octavo's lacks. None and False ask for nothing, and pass."""

    def translate(keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
        for name, remedy in remedies.items():
            if keywords.pop(name, None) not in (None, False):
                raise InvalidRequestError(f"Octavo does not support {name} here. {remedy}", name)
        return keywords

    return translates_keywords(translate)
