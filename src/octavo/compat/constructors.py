"""Lets a dataclass take keywords that are not its fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, TypeVar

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
