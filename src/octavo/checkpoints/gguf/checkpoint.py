"""A GGUF model's weights, by Transformers' names and with the converter's changes undone."""

from __future__ import annotations

import math
from itertools import filterfalse

import torch

from octavo.checkpoints.gguf.config import ROPE_TENSORS
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import damaged
from octavo.checkpoints.gguf.layout import Config, Layout
from octavo.checkpoints.gguf.tensor_table import TensorTable
from octavo.checkpoints.part import ALL
from octavo.weights.forms import Weight

_UNEXPECTED = "is not part of the model that the config describes"
_ROTATED = ("self_attn.q_proj", "self_attn.k_proj")
_STACKS = ("_exps.weight", "_exps.bias")
# After a layer's prefix. A quantiser's, for an 8-bit KV cache.
_CACHE_SCALES = ("attn_k.k_scale", "attn_v.v_scale")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def refuse_unknown_tensors(table: TensorTable) -> None:
    for name in table.files.tensors:
        if not _is_optional(name) and not table.original_names(name):
            raise table.files.fault(name, _UNEXPECTED)


class GgufCheckpoint:
    def __init__(self, files: GgufFiles, layout: Layout, config: Config) -> None:
        """`config` is the file's own, since the order of its rows follows no override."""
        self.files, self._layout, self._config = files, layout, config
        self._table = TensorTable(files, layout)
        self._expert_count: int = next((config[key] for key in _EXPERT_COUNTS if key in config), 0)
        # Each is a tensor's name, and an index in it if it is a stack.
        self._unread: set[tuple[str, int | None]] = set()
        for name in filterfalse(_is_optional, files.tensors):
            experts = range(files.tensors[name].shape[0]) if name.endswith(_STACKS) else [None]
            self._unread.update((name, expert) for expert in experts)
        self._ignored_prefixes: tuple[str, ...] = ()
        # All the experts of a stack share one entry: the stored tensor, and what `_span` gives for its rows.
        self._found_rows: dict[tuple[object, ...], tuple[str, slice, torch.Tensor | None]] = {}
        self.stored_bytes = files.packed_bytes

    def has_matrix(self, module: str) -> bool:
        return self.has_tensor(f"{module}.weight")

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        transposed: bool = False,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Weight:
        """The converter has already turned the matrices that Transformers stores `transposed`."""
        usual_name, expert = self._layout.locate(f"{module}.weight")
        key = (usual_name, outputs, inputs, rows.start, rows.stop)
        if expert is None or expert >= self._expert_count or key not in self._found_rows:
            name, _, order = self._find(f"{module}.weight", (outputs, inputs))
            self._found_rows[key] = name, *_span(order[rows])
        name, span, picked = self._found_rows[key]
        self._unread.discard((name, expert))
        weight = self.files.locate(name, expert, span, columns)
        # Each row is packed by itself.
        return weight if picked is None else weight.select_rows(picked)

    def has_tensor(self, name: str) -> bool:
        return self._layout.locate(name)[0] in self._table.locations

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        stored_name, expert, order = self._find(name, shape)
        values = self.files.read(stored_name, expert).dequantize().reshape(-1, *shape[1:])
        restored = self._layout.restore(name, values[order])
        if restored.isnan().any():
            raise damaged(self.files.label, f"the tensor {stored_name} holds a value that no converter writes")
        return restored

    def cache_scales(self, attention: str) -> tuple[float, float]:
        layer = self._layout.locate(f"{attention}.q_proj.weight")[0].removesuffix("attn_q.weight")
        keys, values = (self._cache_scale(layer + name) for name in _CACHE_SCALES)
        return keys, values

    def ignore(self, prefix: str) -> None:
        self._ignored_prefixes += (prefix,)

    def finish(self) -> None:
        for name, expert in sorted(self._unread):
            if not any(found.startswith(self._ignored_prefixes) for found in self._table.original_names(name, expert)):
                raise self.files.fault(name, _UNEXPECTED if expert is None else f"has an expert that {_UNEXPECTED}")

    def _cache_scale(self, name: str) -> float:
        scale = float(self.files.read(name).dequantize().max()) if name in self.files.tensors else 0.0
        # One that was never calibrated is -1.
        return scale if scale > 0 else 1.0

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[str, int | None, torch.Tensor]:
        """The stored tensor, the index in it if it is a stack, and the stored row of each row."""
        usual_name, expert = self._layout.locate(name)
        location = self._table.locations.get(usual_name)
        if location is None:
            raise self.files.fault(usual_name, "is missing")
        stored = self.files.tensors[location.stored_name]
        # A damaged size must not become a huge list of rows.
        is_possible = shape[0] <= math.prod(stored.shape)
        order, height = location.rows(shape[0], self._config) if is_possible else (torch.empty(0), shape[0])
        expected = (height, *shape[1:])
        if expert is not None:
            expected = (max(self._expert_count, expert + 1), *expected)
        if _squeezed(stored.shape) != _squeezed(expected) or len(order) != shape[0]:
            raise self.files.fault(
                stored.name, f"has the shape {list(stored.shape)}, but the config implies {list(expected)}"
            )
        self._unread.discard((stored.name, expert))
        if self._layout.interleaves_rotary_pairs and name.rpartition(".")[0].endswith(_ROTATED):
            order = self._part_pairs(order)
        return stored.name, expert, order

    def _part_pairs(self, order: torch.Tensor) -> torch.Tensor:
        """In each head, the file has the two rows of a rotary pair side by side. Ours are half a head apart."""
        size = self._config["head_dim"]
        if len(order) % size or size % 2:
            raise damaged(self.files.label, f"its heads of {size} do not divide a tensor's {len(order)} rows")
        return order.view(-1, size // 2, 2).transpose(1, 2).flatten()


def _span(order: torch.Tensor) -> tuple[slice, torch.Tensor | None]:
    """The range that holds those rows, and their places in it, unless they are all of it in order."""
    first, end = int(order.min()), int(order.max()) + 1
    return slice(first, end), None if torch.equal(order, torch.arange(first, end)) else order - first


def _is_optional(name: str) -> bool:
    """Whether the model may leave it unread."""
    return name in ROPE_TENSORS or name.endswith(_CACHE_SCALES)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Converters drop the axes of size 1, such as a convolution's."""
    return [size for size in shape if size != 1]
