"""The tensors of a GGUF model, in one file or split over several. No file is ever mapped."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from octavo.checkpoints.gguf.blocks import TYPES, UNSUPPORTED_TYPES
from octavo.checkpoints.gguf.header import Metadata, StoredTensor, damaged, read_header
from octavo.checkpoints.gguf.tensor_types import DamagedTensorError, FloatType, TensorType
from octavo.checkpoints.part import ALL, Part
from octavo.checkpoints.repository import Repository
from octavo.checkpoints.weight_file import WeightFile
from octavo.errors import CheckpointError
from octavo.weights.forms import Weight
from octavo.weights.stored import Piece


class GgufFiles:
    def __init__(self, repository: Repository, file_names: Sequence[str]) -> None:
        self.repository, self._file_names = repository, file_names
        self.tensors: dict[str, StoredTensor] = {}
        self._file_of: dict[str, str] = {}
        # The files that were on this machine when their headers were read.
        self._local: dict[str, WeightFile] = {}
        self._left_out: tuple[str, ...] = ()
        # The scales that `read` applies, and those of activations, by name.
        self._folded: dict[str, StoredTensor] = {}

    @classmethod
    def open(cls, repository: Repository, file_names: Sequence[str]) -> tuple[GgufFiles, Metadata]:
        """Reads the headers alone, wherever they are. The metadata is large: do not keep it."""
        files = cls(repository, file_names)
        metadata, *_ = (files._add(name) for name in file_names)
        return files, metadata

    @property
    def label(self) -> str:
        return self.repository.label(self._file_names[0])

    @property
    def packed_bytes(self) -> int:
        """What the tensors take in memory."""
        return sum(TYPES[tensor.type_id].packed_bytes(tensor.shape) for tensor in self.tensors.values())

    def select(self, prefixes: tuple[str, ...]) -> GgufFiles:
        """The same files, with only the tensors whose names start so."""
        files = GgufFiles(self.repository, self._file_names)
        files.tensors, files._file_of, files._local = self.tensors, self._file_of, self._local
        files._left_out = self._left_out
        files.leave_out(tuple(name for name in self.tensors if not name.startswith(prefixes)))
        return files

    def leave_out(self, prefixes: tuple[str, ...]) -> None:
        self._left_out += prefixes
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefixes)}

    def fold_scales(self, may_fold: Callable[[str], bool]) -> None:
        """From now on, a matrix comes multiplied by the `.scale` beside it, which is no longer among the tensors.

        NVFP4 and FP8 need one for each matrix. An `.input_scale` has no use, as the kernels scale activations.
        """
        for name in list(self.tensors):
            module, _, suffix = name.rpartition(".")
            matrix = self.tensors.get(f"{module}.weight")
            if suffix in ("scale", "input_scale") and matrix and len(matrix.shape) > 1 and may_fold(name):
                tensor, count = self.tensors.pop(name), math.prod(matrix.shape[:-2])
                if tensor.shape != (count,) or not isinstance(TYPES.get(tensor.type_id), FloatType):
                    raise self._damaged(name, f"must hold a float for each matrix, and so have the shape [{count}]")
                self._folded[name] = tensor

    def matrix_types(self) -> list[TensorType]:
        """The type that holds the most values comes first."""
        counts: Counter[int] = Counter()
        for tensor in self.tensors.values():
            if len(tensor.shape) > 1:
                counts[tensor.type_id] += math.prod(tensor.shape)
        return [TYPES[type_id] for type_id, _ in counts.most_common()]

    def check_types(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.type_id not in TYPES:
                found = UNSUPPORTED_TYPES.get(tensor.type_id, f"number {tensor.type_id}")
                raise CheckpointError(
                    f"In {self._label_of(name)}, the tensor {name} has the type {found}, which Octavo cannot run. "
                    f"It runs {', '.join(kind.name for kind in TYPES.values())}. "
                    "Choose another file, such as Q4_K_M or Q8_0."
                )
            kind = TYPES[tensor.type_id]
            if 0 in tensor.shape or tensor.shape[-1] % kind.block_size:
                raise self._damaged(name, f"has the shape {list(tensor.shape)}, which {kind.name} cannot hold")

    def download(self) -> GgufFiles:
        """The same files on this machine, each known to be whole."""
        folder = self.repository.fetch(self._file_names)
        files = self
        if len(self._local) < len(self._file_names):
            # The repository may have changed since its headers were read.
            files, _ = self.open(self.repository, self._file_names)
            files.leave_out(self._left_out)
            files.fold_scales(self._folded.__contains__)
            files.check_types()
        for name in self._file_names:
            files._check_extents(name, (folder / name).stat().st_size)
        return files

    def read(self, name: str, expert: int | None = None, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A vector comes as a matrix of one row. `expert` picks one matrix of a stack, and only that is read."""
        weight = self._read(self.tensors[name], expert, rows, columns)
        scale = self._folded.get(f"{name.removesuffix('.weight')}.scale")
        if scale is None:
            return weight
        factors = self._read(scale, None, ALL, ALL).dequantize()[0]
        if not factors.isfinite().all():
            raise self._damaged(scale.name, "holds a value that is not finite")
        if expert is not None:
            return weight.scaled(factors[expert].expand(weight.shape[0]))
        return weight.scaled(factors.repeat_interleave(self.tensors[name].shape[-2])[rows])

    def locate(self, name: str, expert: int | None = None, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """What `read` gives, but left in its file where a back end can decode it from there."""
        tensor, read = self.tensors[name], partial(self.read, name, expert, rows, columns)
        file, kind = self._local.get(self._file_of[name]), TYPES[tensor.type_id]
        if file is None or f"{name.removesuffix('.weight')}.scale" in self._folded:
            return read()
        part, start, row_bytes = _find_rows(tensor, expert, rows, columns)
        return kind.locate(Piece(file, start + kind.stored_bytes([part.columns.start]), row_bytes), part, read)

    def extents(self) -> Iterator[tuple[str, tuple[Path, int, int]]]:
        """Each tensor's name, with its file, its start there and its size."""
        for name, tensor in (self.tensors | self._folded).items():
            yield name, (self.repository.folder / self._file_of[name], tensor.offset, _stored_bytes(tensor))

    def fault(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"In {self._label_of(name)}, the tensor {name} {problem}. "
            "Check hf_overrides if you gave any, or download the file again."
        )

    def _read(self, tensor: StoredTensor, expert: int | None, rows: slice, columns: slice) -> Weight:
        file_name, (part, start, row_bytes) = self._file_of[tensor.name], _find_rows(tensor, expert, rows, columns)
        try:
            with self.repository.open(file_name, start, part.height * row_bytes) as file:
                return TYPES[tensor.type_id].read(file, part)
        except DamagedTensorError as error:
            raise self._damaged(tensor.name, str(error)) from None
        finally:
            if file_name in self._local:
                self._local[file_name].require_unchanged()

    def _add(self, file_name: str) -> Metadata:
        label, path = self.repository.label(file_name), self.repository.folder / file_name
        if os.path.isfile(path):
            self._local[file_name] = WeightFile(path)
        metadata, tensors = read_header(label, partial(self._read_bytes, file_name))
        count = metadata.get("split.count", int, 1) or 1
        if count != len(self._file_names):
            raise CheckpointError(
                f"{label} is one of {count} parts, but its name implies {len(self._file_names)}. "
                f"Keep the parts together, under names that end like -00001-of-{count:05}.gguf."
            )
        for tensor in tensors:
            if tensor.name in self.tensors:
                raise damaged(label, f"the tensor {tensor.name} is already in {self._label_of(tensor.name)}")
            self.tensors[tensor.name], self._file_of[tensor.name] = tensor, file_name
        return metadata

    def _read_bytes(self, file_name: str, start: int, size: int) -> bytes:
        with self.repository.open(file_name, start, size) as file:
            return file.read(size)

    def _check_extents(self, file_name: str, file_size: int) -> None:
        tensors = [tensor for name, tensor in (self.tensors | self._folded).items() if self._file_of[name] == file_name]
        tensors.sort(key=lambda tensor: tensor.offset)
        for index, tensor in enumerate(tensors, 1):
            end = min(file_size, tensors[index].offset) if index < len(tensors) else file_size
            needed, available = _stored_bytes(tensor), max(0, end - tensor.offset)
            if needed > available:
                raise self._damaged(
                    tensor.name,
                    f"needs {needed:,} bytes for {list(tensor.shape)} of {TYPES[tensor.type_id].name}, "
                    f"but the file has {available:,} for it",
                )

    def _damaged(self, name: str, problem: str) -> CheckpointError:
        return damaged(self._label_of(name), f"the tensor {name} {problem}")

    def _label_of(self, name: str) -> str:
        return self.repository.label(self._file_of.get(name, self._file_names[0]))


def _find_rows(tensor: StoredTensor, expert: int | None, rows: slice, columns: slice) -> tuple[Part, int, int]:
    """The part, where its first row starts, and the bytes of a whole row."""
    shape = tensor.shape if expert is None else tensor.shape[1:]
    part = Part.of(math.prod(shape[:-1]), shape[-1], rows, columns)
    row_bytes = TYPES[tensor.type_id].stored_bytes(shape[-1:])
    return part, tensor.offset + ((expert or 0) * part.outputs + part.rows.start) * row_bytes, row_bytes


def _stored_bytes(tensor: StoredTensor) -> int:
    return TYPES[tensor.type_id].stored_bytes(tensor.shape)
