"""bitsandbytes' NF4 and FP4: the whole matrix as one run of nibbles, the high one first, in blocks with a scale."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from octavo.checkpoints.part import Part, covering, shifted, widened
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.groups import check_finite, read_floats
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import repack_words
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.codes import pack_codes
from octavo.weights.forms import FLOAT_TYPES, SMALLEST_GROUP, Groups, TableWeight, Weight
from octavo.weights.rows import convert_rows

_TYPES = ("nf4", "fp4")


@dataclass(frozen=True)
class _State:
    shape: list[int]
    block_size: int
    # For scales that are themselves quantised; 0 where they are not.
    nested_block_size: int
    nested_offset: float


class Bitsandbytes:
    names = frozenset({"bitsandbytes"})

    def __init__(self, settings: Settings) -> None:
        if settings.get("load_in_8bit", "_load_in_8bit", kind=bool, default=False):
            raise settings.refuse("load_in_8bit", "LLM.int8 is not supported")
        self._type = settings.choice("bnb_4bit_quant_type", among=_TYPES, default="fp4")
        self.description: str | None = f"bitsandbytes {self._type}"

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        # With `quant_storage`, the codes can pose as floats.
        return f"{module}.weight.absmax" in files or files.holds_codes(f"{module}.weight")

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        name, outputs, inputs = f"{module}.weight", part.outputs, part.inputs
        states = {kind: f"{name}.quant_state.bitsandbytes__{kind}" for kind in _TYPES}
        state = _read_state(files, next(filter(files.__contains__, states.values()), states[self._type]))
        if state.shape != [outputs, inputs]:
            raise files.wrong_shape(name, state.shape, (outputs, inputs))
        stored, byte_count, size = files.read(name), math.ceil(outputs * inputs / 2), state.block_size
        if stored.nbytes != byte_count:
            raise files.wrong_shape(name, stored.shape, (byte_count // stored.itemsize, 1))
        octets = stored.flatten().view(torch.uint8)
        table = read_floats(files, f"{name}.quant_map", (16,)).float()
        blocks = covering(slice(part.rows.start * inputs, part.rows.stop * inputs), size)
        scales = _read_scales(files, name, state, blocks)
        if inputs % size:
            if not table.eq(0).any():
                raise files.damaged(f"{name}.quant_map", "has no code for zero")
            return _read_straddling_blocks(octets, scales, table, part, size)

        columns = plan_columns(part, size)
        window = octets.view(outputs, -1)[part.rows, covering(widened(columns.window, 8), 2)]

        def convert(rows: slice) -> list[Tensor]:
            return [repack_words((window[rows] << 4 | window[rows] >> 4).view(torch.int32), 4)]

        return TableWeight(
            codes=convert_rows(part.height, 2 * window.shape[1], convert)[0],
            table=table,
            inputs=part.width,
            scales=(columns.selection.select_groups(Groups(scales.view(part.height, -1), size)),),
            input_order=columns.selection.input_order,
        )


def _read_state(files: TensorFiles, name: str) -> _State:
    text = files.read(name, dtypes=[torch.uint8]).numpy().tobytes()
    try:
        values = json.loads(text)
        state = _State(
            list(values["shape"]),
            int(values["blocksize"]),
            int(values.get("nested_blocksize", 0)),
            float(values.get("nested_offset", 0)),
        )
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise files.damaged(name, f"does not describe a matrix ({error!r:.80})") from None
    if state.block_size <= 0 or state.block_size % SMALLEST_GROUP:
        raise files.damaged(name, f"gives blocks of {state.block_size}, which is no multiple of {SMALLEST_GROUP}")
    if state.nested_block_size < 0 or not math.isfinite(state.nested_offset):
        raise files.damaged(name, "does not describe its nested scales")
    return state


def _read_scales(files: TensorFiles, name: str, state: _State, blocks: slice) -> Tensor:
    count, size = math.ceil(math.prod(state.shape) / state.block_size), state.nested_block_size
    stored = files.read(f"{name}.absmax", (count,), [torch.uint8] if size else FLOAT_TYPES)[blocks]
    if not size:
        check_finite(files, f"{name}.absmax", stored)
        return stored
    table = read_floats(files, f"{name}.nested_quant_map", (256,)).float()
    outer = read_floats(files, f"{name}.nested_absmax", (math.ceil(count / size),))[covering(blocks, size)].float()
    outer = outer.repeat_interleave(min(size, count))[shifted(blocks, -widened(blocks, size).start)]
    return table.index_select(0, stored.int()).mul_(outer).add_(state.nested_offset)


def _read_straddling_blocks(octets: Tensor, scales: Tensor, table: Tensor, part: Part, size: int) -> Weight:
    """Blocks run on from row to row, so a group of `size` inputs lies in two of them, split anew in each row.

    Each input is stored twice, under the scale of either block. The copy under the wrong one is zero.
    `scales` starts with the block in which the part's first row starts.
    """
    inputs, width = part.inputs, part.width
    groups, zero = math.ceil(width / size), int(table.abs().argmin())
    padding = (0, groups * size - width)

    def convert(rows: slice) -> list[Tensor]:
        rows = shifted(rows, part.rows.start)
        starts = torch.arange(rows.start, rows.stop)[:, None] * inputs + part.columns.start
        codes = octets.new_full((len(starts), groups * size), zero)
        # Every other row lies a whole number of bytes further on.
        for parity, start in enumerate(starts[:2, 0].tolist()):
            target, nibbles = codes[parity::2, :width], slice(start % 2, start % 2 + width)
            pairs = octets[start // 2 :].as_strided((len(target), covering(nibbles, 2).stop), (inputs, 1))
            target.copy_(torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1)[:, nibbles])
        codes = codes.unflatten(1, (groups, size))
        in_first = (torch.arange(size) < size - starts % size)[:, None]  # [rows, 1, size]
        copies = torch.cat([codes.where(in_first, zero), codes.where(~in_first, zero)], dim=1)
        first = starts // size - part.rows.start * inputs // size + torch.arange(groups)
        blocks = torch.cat([first, first + 1], dim=1).clamp_(max=len(scales) - 1)
        return [pack_codes(copies.flatten(1), 4), scales[blocks]]

    codes, row_scales = convert_rows(part.height, width, convert)
    order = functional.pad(torch.arange(width, dtype=torch.int32), padding, value=-1).repeat(2)
    return TableWeight(codes=codes, table=table, inputs=width, scales=(Groups(row_scales, size),), input_order=order)
