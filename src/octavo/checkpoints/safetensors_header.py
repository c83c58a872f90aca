"""Where the tensors of a safetensors file lie."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from octavo.checkpoints.damage import download_again
from octavo.checkpoints.weight_file import WeightFile
from octavo.errors import CheckpointError
from octavo.weights.stored import Piece

# The format's own limit.
_LARGEST_HEADER = 100_000_000
_TYPE_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_DTYPES: dict[str, torch.dtype] = {
    key: getattr(torch, name) for key, name in _TYPE_NAMES.items() if hasattr(torch, name)
}


class Location(NamedTuple):
    file: WeightFile
    start: int
    shape: tuple[int, ...]
    type_name: str

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a type that Octavo does not know, which is no fault in a tensor that nothing reads."""
        return _DTYPES.get(self.type_name)

    @property
    def row_bytes(self) -> int:
        """Of one entry of the first dimension."""
        return math.prod(self.shape[1:]) * _DTYPES[self.type_name].itemsize

    def entry(self, index: int) -> Location:
        return Location(self.file, self.start + index * self.row_bytes, self.shape[1:], self.type_name)

    def rows(self, rows: slice) -> Location:
        shape = (rows.stop - rows.start, *self.shape[1:])
        return Location(self.file, self.start + rows.start * self.row_bytes, shape, self.type_name)

    def piece(self, first_row: int, first_byte: int) -> Piece:
        return Piece(self.file, self.start + first_row * self.row_bytes + first_byte, self.row_bytes)

    def read(self) -> torch.Tensor:
        dtype = _DTYPES[self.type_name]
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype)
        octets = self.file.read(self.start, math.prod(self.shape) * dtype.itemsize)
        return torch.from_numpy(octets).view(dtype).reshape(self.shape)


def read_entries(read: Callable[[int, int], bytes]) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and what the header says of each tensor. `read` takes a start and a size."""
    size = int.from_bytes(read(0, 8), "little")
    if not 0 < size <= _LARGEST_HEADER:
        raise ValueError(f"a header of {size:,} bytes")
    return 8 + size, {name: entry for name, entry in json.loads(read(8, size)).items() if name != "__metadata__"}


def locate_tensors(file: WeightFile) -> dict[str, Location]:
    """As the format demands, the tensors must fill the rest of the file with no gap."""
    locations, end = {}, 0
    with explaining_damage(str(file.path)):
        data_start, entries = read_entries(lambda start, size: file.read(start, size).tobytes())
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            if not all(type(number) is int and 0 <= number < 2**63 for number in (start, stop, *shape)):
                raise ValueError(f"{name} has a size that is no count")
            location = locations[name] = Location(file, data_start + start, shape, entry["dtype"])
            if start != end or stop < start:
                raise ValueError(f"{name} does not start where the tensor before it ends")
            if location.dtype is not None and stop - start != math.prod(shape) * location.dtype.itemsize:
                raise ValueError(f"the bytes of {name} do not match its shape")
            end = stop
        if data_start + end != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header implies {data_start + end:,}")
    return locations


@contextmanager
def explaining_damage(label: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{label} is damaged or cut off ({error}). {download_again(label)}") from None
