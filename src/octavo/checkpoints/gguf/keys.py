"""The keys of a file's architecture, with a record of those that its config has taken in."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.errors import CheckpointError

T = TypeVar("T")

_USE_ORIGINAL = "Give the model in the Hugging Face layout instead."


class Keys:
    """Each key is given without the architecture's name."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.prefix = metadata.get("general.architecture", str)
        self.honoured: set[str] = set()

    def peek(self, key: str) -> Any:
        """The value, of any type, without honouring it."""
        return self.metadata.values.get(f"{self.prefix}.{key}")

    def find(self, key: str, kind: type[T]) -> T | None:
        self.honoured.add(key)
        return self.metadata.find(f"{self.prefix}.{key}", kind)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.honoured.add(key)
        return self.metadata.get(f"{self.prefix}.{key}", kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Of a list with an entry for each layer, the first that is not 0. The list as a whole is not honoured."""
        if isinstance(self.peek(key), list):
            size = next(filter(None, self.metadata.get_list(f"{self.prefix}.{key}", int)), 0)
        else:
            size = self.get(key, int, default)
        if size < 1:
            raise self.damaged(key, f"is {size}")
        return size

    def per_layer(self, key: str, layer_count: int, default: int | None = None) -> list[int]:
        """From one number for all layers, or from a list. A list may go on into the draft layers."""
        if not isinstance(values := self.peek(key), list):
            return [self.get(key, int, default)] * layer_count
        self.honoured.add(key)
        counts = (layer_count, self.peek("block_count"))
        if len(values) not in counts or not all(isinstance(value, int) for value in values):
            raise self.damaged(key, f"is neither a number nor a list of {layer_count}")
        return [int(value) for value in values[:layer_count]]

    def translate(self, keys: Mapping[str, tuple[str, type]]) -> dict[str, Any]:
        """`keys` leads from a name to a key and its type. Gives the values of those that the file has."""
        values: dict[str, Any] = {name: self.find(key, kind) for name, (key, kind) in keys.items()}
        return {name: value for name, value in values.items() if value is not None}

    def require(self, key: str, *allowed: Any) -> None:
        self.honoured.add(key)
        require_values(self.metadata, {f"{self.prefix}.{key}": allowed})

    def refusal(self, key: str, supported: str) -> CheckpointError:
        return _refusal(self.metadata, f"{self.prefix}.{key}", supported)

    def damaged(self, key: str, problem: str) -> CheckpointError:
        return damaged(self.metadata.file, f"{self.prefix}.{key} {problem}")


def require_values(metadata: Metadata, allowed: Mapping[str, Sequence[Any]], remedy: str = _USE_ORIGINAL) -> None:
    """A key may be missing. One that has an entry for each layer must have an allowed value in each."""
    for key, values in allowed.items():
        found = metadata.values.get(key, [])
        entries = found if isinstance(found, list) else [found]
        if not all(any(_is_same(entry, value) for value in values) for entry in entries):
            raise _refusal(metadata, key, f"only {values[0]!r} there" if values else "no file with that key", remedy)


def _refusal(metadata: Metadata, key: str, supported: str, remedy: str = _USE_ORIGINAL) -> CheckpointError:
    found = reprlib.repr(metadata.values.get(key))
    return CheckpointError(f"In {metadata.file}, {key} is {found}. Octavo runs {supported}. {remedy}")


def _is_same(found: object, value: Any) -> bool:
    if isinstance(found, float) and not isinstance(value, str):
        return math.isclose(found, value, rel_tol=1e-5)
    return bool(found == value)
