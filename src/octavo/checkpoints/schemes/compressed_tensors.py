"""compressed-tensors, as llm-compressor writes it: [outputs, inputs] of FP8, int8, or packed integers or FP4."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.checkpoints.part import Part
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.fp4 import pairs_shape, read_mxfp4, read_nvfp4, read_pairs
from octavo.checkpoints.schemes.groups import Grid, sort_by_group, zero_points
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import read_words, unpack_range, word_count
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.codes import pack_codes
from octavo.weights.forms import Float8Weight, Groups, IntegerWeight, Weight
from octavo.weights.fp4 import MXFP4_GROUP, NVFP4_GROUP
from octavo.weights.rows import convert_rows
from octavo.weights.sharding import Selection

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# Each one's strategy, group size and type of scales.
_FP4_FORMATS = {
    "nvfp4-pack-quantized": ("tensor_group", NVFP4_GROUP, "torch.float8_e4m3fn"),
    "mxfp4-pack-quantized": ("group", MXFP4_GROUP, "torch.uint8"),
}
_REORDERED = ("group", "dynamic", True)
_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Layout:
    is_float: bool
    bits: int
    grid: Grid
    is_symmetric: bool
    is_reordered: bool

    @property
    def kind(self) -> str:
        if not self.is_float:
            return f"int{self.bits}"
        return "fp8" if self.bits == 8 else "nvfp4" if self.grid.columns == NVFP4_GROUP else "mxfp4"


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        _refuse_extensions(settings)
        groups = settings.part("config_groups")
        layouts: dict[str, _Layout] = {}
        for group in map(groups.part, groups.values):
            if group.values.get("weights") is not None:
                source, weights = group if group.values.get("format") else settings, group.part("weights")
                fp4 = _FP4_FORMATS.get(source.choice("format", among=[*_FORMATS, *_FP4_FORMATS]))
                layout = _read_fp4_layout(weights, *fp4) if fp4 else _read_layout(weights)
                layouts |= dict.fromkeys(group.strings("targets"), layout)
        self._layouts = layouts
        # A config may name each of 70,000 experts' modules, so only the patterns are tried one by one.
        self._ignored = set(settings.strings("ignore"))
        self._ignored_patterns = list(_patterns(settings, self._ignored).values())
        self._patterns = _patterns(settings, layouts)
        distinct = set(layouts.values())
        self._only_layout = distinct.pop() if len(distinct) == 1 else None
        kinds = sorted({layout.kind for layout in layouts.values()})
        self.description = f"compressed-tensors {' and '.join(kinds)}" if kinds else None
        self.names = frozenset(
            {"compressed-tensors", "compressed_tensors", *(kinds if kinds in (["fp8"], ["nvfp4"], ["mxfp4"]) else ())}
        )

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        is_packed = f"{module}.weight_packed" in files or f"{module}.weight_shape" in files
        return is_packed or files.holds_codes(f"{module}.weight")

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        outputs, inputs = part.outputs, part.inputs
        is_packed = not files.holds_codes(f"{module}.weight")
        name = f"{module}.weight_packed" if is_packed else f"{module}.weight"
        layout = self._layout_of(module)
        if layout is None or (layout.is_float and is_packed != (layout.bits == 4)):
            raise files.fault(name, "is quantised in a way that the config does not give for it")
        if layout.kind == "mxfp4":
            return read_mxfp4(files, name, pairs_shape(part), f"{module}.weight_scale", part)
        if layout.kind == "nvfp4":
            names = f"{module}.weight_scale", f"{module}.weight_global_scale"
            return read_nvfp4(files, read_pairs(files, name, part), *names, part, divides=True)
        if is_packed:
            stored = files.read(name, (outputs, word_count(inputs, layout.bits)), [torch.int32])
        else:
            stored = files.read(name, (outputs, inputs), [torch.float8_e4m3fn if layout.is_float else torch.int8])
        if (shape_name := f"{module}.weight_shape") in files:
            shape = files.read(shape_name, (2,), _INDEX_TYPES).tolist()
            if shape != [outputs, inputs]:
                raise files.wrong_shape(name, shape, (outputs, inputs))
        order = _read_order(files, f"{module}.weight_g_idx", layout, inputs)
        columns = plan_columns(part, layout.grid.columns or inputs, order)
        selection, stored = columns.selection, stored[part.rows]
        scales = layout.grid.read_scales(files, f"{module}.weight_scale", part, selection)
        if layout.is_float:
            codes = columns.arrange(stored.view(torch.uint8)[:, columns.window]).view(stored.dtype)
            return Float8Weight(codes=codes, inputs=part.width, scales=(scales,), input_order=selection.input_order)

        def convert(rows: slice) -> list[Tensor]:
            codes = _unsigned(files, name, stored[rows, columns.window], layout.bits)
            return [pack_codes(columns.arrange(codes), layout.bits)]

        codes = read_words(stored, layout.bits, columns) if is_packed else convert_rows(part.height, inputs, convert)[0]
        return IntegerWeight(
            codes=codes,
            bits=layout.bits,
            inputs=part.width,
            scales=(scales,),
            zero_points=_read_zero_points(files, f"{module}.weight_zero_point", layout, part, selection),
            input_order=selection.input_order,
        )

    def _layout_of(self, module: str) -> _Layout | None:
        """The format's order: `ignore`, then exact names, patterns by the alphabet, and the module's class."""
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        if self._ignored & {kind, module} or any(pattern.match(module) for pattern in self._ignored_patterns):
            return None
        if module in self._layouts:
            return self._layouts[module]
        for target, pattern in self._patterns.items():
            if pattern.match(module):
                return self._layouts[target]
        # Transformers renames some models' modules as it saves them, and the targets keep the other names.
        return self._only_layout or self._layouts.get(kind)


def _patterns(settings: Settings, targets: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {target: settings.compile(target[3:]) for target in sorted(targets) if target.startswith("re:")}


def _refuse_extensions(settings: Settings) -> None:
    # Many checkpoints merely note how sparse their dense weights happen to be.
    sparsity = settings.part("sparsity_config")
    if sparsity.values.get("format", "dense") != "dense":
        raise sparsity.refuse("format", "sparsity is supported only where it is stored dense")
    if settings.part("transform_config").values:
        raise settings.refuse("transform_config", "transforms are not supported")
    cache = settings.part("kv_cache_scheme").values
    if cache and (cache.get("type"), cache.get("num_bits", 8)) != ("float", 8):
        raise settings.refuse("kv_cache_scheme", "a quantised cache must hold 8-bit floats")


def _read_layout(weights: Settings) -> _Layout:
    is_float = weights.choice("type", among=["int", "float"], default="int") == "float"
    bits = weights.choice("num_bits", among=[8] if is_float else [4, 8], default=8)
    is_symmetric = weights.choice("symmetric", among=[True] if is_float else [True, False], default=True)
    implied = {"None": "tensor", "-1": "channel"}.get(str(weights.values.get("group_size")), "group")
    strategy = weights.choice("strategy", among=["tensor", "channel", "group", "block"], default=implied)
    if "e8m0" in (scale_type := str(weights.values.get("scale_dtype"))) or "int" in scale_type:
        raise weights.refuse("scale_dtype", "scales must be floats of 16 or 32 bits")
    if strategy == "block":
        grid = Grid(*weights.block_shape("block_structure"))
    elif strategy == "group":
        grid = Grid(1, weights.group_size("group_size"))
    else:
        grid = Grid(1 if strategy == "channel" else None, None)
    is_reordered = strategy == "group" and weights.values.get("actorder") in _REORDERED
    return _Layout(is_float, bits, grid, is_symmetric, is_reordered)


def _read_fp4_layout(weights: Settings, strategy: str, size: int, scale_type: str) -> _Layout:
    weights.choice("type", among=["float"])
    weights.choice("num_bits", among=[4])
    weights.choice("group_size", among=[size])
    weights.choice("symmetric", among=[True], default=True)
    weights.choice("strategy", among=[strategy], default=strategy)
    weights.choice("scale_dtype", among=[scale_type, scale_type.removeprefix("torch.")], default=scale_type)
    if weights.values.get("actorder") in _REORDERED:
        raise weights.refuse("actorder", "groups of FP4 must be in order")
    return _Layout(True, 4, Grid(1, size), True, False)


def _read_order(files: TensorFiles, name: str, layout: _Layout, inputs: int) -> Tensor | None:
    if name not in files and not layout.is_reordered:
        return None
    group_of_input = files.read(name, (inputs,), _INDEX_TYPES)
    # A module that was never reordered keeps its initial -1.
    if group_of_input.eq(-1).all():
        return None
    return sort_by_group(files, name, group_of_input, layout.grid.columns or inputs)


def _read_zero_points(files: TensorFiles, name: str, layout: _Layout, part: Part, selection: Selection) -> Groups | int:
    if layout.is_symmetric:
        return 1 << layout.bits - 1
    if files.read(name).dtype == torch.int32:
        # Packed along the outputs, unlike the codes.
        groups = layout.grid.shape(part.outputs, part.inputs)[1]
        words = files.read(name, (word_count(part.outputs, layout.bits), groups))
        values = unpack_range(words.T, layout.bits, part.rows).T
    else:
        values = _unsigned(files, name, layout.grid.read(files, name, part, [torch.int8]).values, layout.bits)
    return zero_points(values, layout.grid.columns or part.inputs, selection)


def _unsigned(files: TensorFiles, name: str, signed: Tensor, bits: int) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and codes.max() >> bits:
        raise files.fault(name, f"holds values that do not fit in {bits} bits")
    return codes
