"""What the reader of a format provides, and how it gets its settings."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeVar

from octavo.checkpoints.part import Part
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import SMALLEST_GROUP, Weight

Kind = TypeVar("Kind")
_KIND_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Scheme(Protocol):
    """Made from `Settings`, before any weight is fetched."""

    # For the log. None if no matrix is quantised.
    description: str | None
    # The values of `--quantization` that name it.
    names: frozenset[str]

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        """The tensors decide. A config's skip list often names modules otherwise than the files do."""

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        """Only the part is converted."""


class UnsupportedSettingError(Exception):
    """The message completes "The model is quantised with ..."."""


class Settings:
    """A `quantization_config`, or a part of one. Where a method takes several keys, they are synonyms."""

    def __init__(self, method: str, values: Mapping[str, Any]) -> None:
        self.method = method
        self.values = values

    def get(self, *keys: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        """Without a default, the setting is required. Null counts as absent."""
        key = self._first(keys)
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise self.refuse(key, f"it must be {_KIND_NAMES[kind]}")
        return value

    def choice(self, *keys: str, among: Collection[Kind], default: Kind | None = None) -> Kind:
        key = self._first(keys)
        value = default if self.values.get(key) is None else self.values[key]
        for choice in among:
            if choice == (value.lower() if isinstance(value, str) else value):
                return choice
        raise self.refuse(key, f"it must be {' or '.join(map(str, among))}")

    def part(self, key: str) -> Settings:
        return Settings(self.method, self.get(key, kind=dict, default={}))

    def strings(self, key: str) -> list[str]:
        values = self.get(key, kind=list, default=[])
        if not all(isinstance(value, str) for value in values):
            raise self.refuse(key, "it must be a list of strings")
        return values

    def group_size(self, *keys: str, default: int | None = None) -> int | None:
        """None for one group a row."""
        size = self.get(*keys, kind=int, default=default)
        if size != -1 and (size <= 0 or size % SMALLEST_GROUP):
            raise self.refuse(self._first(keys), f"it must be a multiple of {SMALLEST_GROUP}, or -1")
        return None if size == -1 else size

    def block_shape(self, key: str) -> tuple[int, int]:
        shape = self.get(key, kind=list)
        if len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape) or shape[1] % SMALLEST_GROUP:
            raise self.refuse(key, f"it must be [rows, columns], the columns a multiple of {SMALLEST_GROUP}")
        return shape[0], shape[1]

    def compile(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise UnsupportedSettingError(f"{self.method} and the invalid pattern {pattern!r} ({error})") from None

    def refuse(self, key: str, reason: str) -> UnsupportedSettingError:
        setting = f"no {key}" if self.values.get(key) is None else f"{key}={self.values[key]!r:.80}"
        return UnsupportedSettingError(f"{self.method} and {setting} ({reason})")

    def _first(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if self.values.get(key) is not None), keys[0])
