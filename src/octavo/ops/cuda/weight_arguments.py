"""Takes a weight, in any of its forms, apart into the arguments of a kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.weights.codebooks import IndexLayout
from octavo.weights.forms import (
    CodebookWeight,
    Float8Weight,
    FloatWeight,
    Groups,
    IntegerWeight,
    QuantizedWeight,
    TableWeight,
    Weight,
)

LEVELS = ("scales", "outer_scales", "zero_points", "offsets", "outer_offsets")
_FIRST_CAPABILITY_WITH_E4M3 = 89
# The bytes of a kernel's widest load.
ALIGNMENT = 16
# The columns in one step of the FP8 product, within which no scale may change.
FLOAT8_DEPTH = 128


@dataclass(frozen=True)
class WeightArguments:
    """A weight under the names that kernels give its parts. No large tensor is copied."""

    tensors: dict[str, Tensor | None]
    constants: dict[str, int | str]
    input_order: Tensor | None
    # The stored columns.
    columns: int
    # The greatest power of two for which no run of that many columns crosses a group's end; None if one covers the row.
    run: int | None


def weight_arguments(target: Target, weight: Weight) -> WeightArguments:
    levels: dict[str, Groups] = {}
    table, input_order, columns, zero_point = None, None, weight.shape[1], 0
    if isinstance(weight, QuantizedWeight):
        input_order, columns = weight.input_order, weight.columns
        levels |= _named_levels("scales", weight.scales)
    if isinstance(weight, FloatWeight):
        kind, bits, codes = "float", 8 * weight.values.itemsize, weight.values
    elif isinstance(weight, Float8Weight):
        kind = "e4m3" if target.capability >= _FIRST_CAPABILITY_WITH_E4M3 else "e4m3 bits"
        bits, codes = 8, weight.codes.view(torch.int8)
    elif isinstance(weight, TableWeight):
        # Triton would prefetch look-ups of 4 bytes into shared memory, and overflow that of sm_89.
        table = weight.table if target.dtype == torch.float32 else weight.table.half()
        if isinstance(weight, CodebookWeight):
            layout, codes = weight.layout, weight.codes
            kind, bits = "octets" if layout.entry_size == 8 else "quartets", layout.index_bits
            entries = weight.codebook.cpu().numpy().tobytes()
            table = _entry_values(entries, layout, tuple(table.tolist()), table.dtype, table.device)
        else:
            kind, bits, codes = "table", 4, weight.codes.view(torch.int32)
    elif isinstance(weight, IntegerWeight):
        kind, bits, codes = "integer", weight.bits, weight.codes.view(torch.int32)
        levels |= _named_levels("offsets", weight.offsets)
        if isinstance(weight.zero_points, Groups):
            levels["zero_points"] = weight.zero_points
        else:
            zero_point = weight.zero_points
    else:
        raise NotImplementedError(f"no GPU kernel reads a {type(weight).__name__}")

    tensors = {"codes": codes, "table": table} | {
        name: levels[name].values if name in levels else None for name in LEVELS
    }
    sizes = {name: min(level.size, columns) for name, level in levels.items()}
    common = math.gcd(*(size for size in sizes.values() if size < columns))
    # A scale that covers its row can wait for the sum, unless something is added to the scaled codes.
    scales_last = "offsets" not in sizes and all(sizes.get(name, columns) == columns for name in LEVELS[:2])
    constants: dict[str, int | str] = {
        "KIND": kind,
        "BITS": bits,
        "COLUMNS": columns,
        "ZERO_POINT": zero_point,
        "SCALES_LAST": scales_last,
        **{f"{name.upper()}_GROUP": sizes.get(name, 0) for name in LEVELS},
    }
    return WeightArguments(tensors, constants, input_order, columns, common & -common or None)


def multiplies_in_float8(weight: Weight) -> bool:
    if not isinstance(weight, Float8Weight) or weight.input_order is not None or len(weight.scales) > 1:
        return False
    size = weight.scales[0].size
    return weight.inputs % 16 == 0 and (size >= weight.inputs or size % FLOAT8_DEPTH == 0)


def aligned(tensor: Tensor) -> Tensor:
    """Only a slice of a larger tensor can need the copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@cache
def _entry_values(
    entries: bytes, layout: IndexLayout, table: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """[1 or 2, entries, entry_size], flat: without the sign, and then with it. Thousands of experts share one."""
    nibbles = torch.tensor(list(entries)).view(-1, 4)
    codes = torch.cat([nibbles & 15, nibbles >> 4], dim=1)[:, : layout.entry_size].flatten()
    return torch.tensor(table)[torch.cat([codes, codes | 8]) if layout.has_signs else codes].to(device, dtype)


def _named_levels(name: str, levels: tuple[Groups, ...]) -> dict[str, Groups]:
    if len(levels) > 2:
        raise NotImplementedError(f"the GPU kernels read at most 2 levels of {name}, and not {len(levels)}")
    return dict(zip((name, f"outer_{name}"), levels, strict=False))
