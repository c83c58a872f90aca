"""Parses the start of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader takes seconds over a large vocabulary, and needs the whole file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from octavo.checkpoints.damage import download_again
from octavo.errors import CheckpointError

T = TypeVar("T")

MAGIC = b"GGUF"
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FIRST_READ_BYTES = 1 << 20
# Real headers stay under 20 MB. A damaged length must not pull the whole file into memory.
_LARGEST_HEADER_BYTES = 128 << 20
_MOST_DIMENSIONS = 4
_DEEPEST_ARRAY = 8


@dataclass(frozen=True)
class StoredTensor:
    name: str
    # As PyTorch orders it, which is the reverse of the file's order.
    shape: tuple[int, ...]
    type_id: int
    # From the start of the file.
    offset: int


class Metadata:
    """Typed access to a file's keys."""

    def __init__(self, file: str, values: dict[str, Any]) -> None:
        self.file = file
        self.values = values

    def find(self, key: str, kind: type[T]) -> T | None:
        value: T | None = self.values.get(key)
        if value is not None and not _is_of_kind(value, kind):
            raise damaged(self.file, f"{key} is of the type {type(value).__name__}, and not {kind.__name__}")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.find(key, kind)
        if value is not None:
            return value
        if default is None:
            raise damaged(self.file, f"it lacks the key {key}")
        return default

    def get_list(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        items: list[T] = self.get(key, list, default)
        # An array holds one type.
        if items and not _is_of_kind(items[0], kind):
            raise damaged(self.file, f"{key} holds {type(items[0]).__name__}, and not {kind.__name__}")
        return items


def damaged(file: str, problem: str) -> CheckpointError:
    return CheckpointError(f"{file} is damaged or cut off: {problem}. {download_again(file)}")


def read_header(file: str, read: Callable[[int, int], bytes]) -> tuple[Metadata, list[StoredTensor]]:
    """`read(start, size)` gives fewer bytes only where the file ends. `file` is its name, for messages."""
    cursor = _Cursor(file, read)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise CheckpointError(f"{file} is not a GGUF file: it does not start with 'GGUF'. {download_again(file)}")
    version = cursor.number("I")
    if version not in (2, 3):
        found = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
        raise CheckpointError(f"{file} {found}. Octavo reads little-endian files of versions 2 and 3.")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = Metadata(file, {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)})
    entries = [(cursor.string(), cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", int, 32)
    if alignment < 1:
        raise damaged(file, f"general.alignment is {alignment}")
    start = cursor.position + -cursor.position % alignment
    return metadata, [StoredTensor(name, shape, type_id, start + offset) for name, shape, type_id, offset in entries]


def _is_of_kind(value: object, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


class _Cursor:
    def __init__(self, file: str, read: Callable[[int, int], bytes]) -> None:
        self._file, self._read = file, read
        self._data = b""
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            self._read_up_to(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        (value,) = struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))
        # The shortest decimal of a float32, so that a temperature of 0.7 reads as it was written.
        return float(str(np.float32(value))) if code == "f" else value

    def count(self) -> int:
        count: int = self.number("Q")
        if count > _LARGEST_HEADER_BYTES:
            raise damaged(self._file, f"before byte {self.position:,}, its header has a count of {count:,}")
        return count

    def string(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        dimensions = self.number("I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise damaged(self._file, f"before byte {self.position:,}, a tensor has {dimensions} dimensions")
        return tuple(reversed([self.number("Q") for _ in range(dimensions)]))

    def value(self, type_id: int, depth: int = 0) -> Any:
        if type_id in _NUMBER_CODES:
            return self.number(_NUMBER_CODES[type_id])
        if type_id == _STRING:
            return self.string()
        if type_id != _ARRAY or depth == _DEEPEST_ARRAY:
            raise damaged(self._file, f"before byte {self.position:,}, its header has a value of type {type_id}")
        item_type, count = self.number("I"), self.count()
        if item_type in _NUMBER_CODES:
            layout = struct.Struct(f"<{count}{_NUMBER_CODES[item_type]}")
            return list(layout.unpack(self.take(layout.size)))
        if item_type == _STRING:
            return self._strings(count)
        return [self.value(item_type, depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        """`string` without its calls: a vocabulary and its merges have some 300,000."""
        strings, data, end, unpack = [], self._data, self.position, struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._read_up_to(start)
            end = start + unpack(data, end)[0]
            if end > len(data):
                data = self._read_up_to(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _read_up_to(self, end: int) -> bytes:
        if end > _LARGEST_HEADER_BYTES:
            raise damaged(self._file, f"its header claims to run on to byte {end:,}")
        held = len(self._data)
        self._data += self._read(held, max(end - held, held, _FIRST_READ_BYTES))
        if end > len(self._data):
            raise damaged(self._file, f"its header needs {end:,} bytes or more, but the file has {len(self._data):,}")
        return self._data
