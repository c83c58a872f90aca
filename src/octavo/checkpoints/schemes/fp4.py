"""MXFP4 and NVFP4: e2m1 codes, the first of each two in a byte's low nibble, and a byte of scale for each group."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo.checkpoints.part import Part, covering, widened
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.groups import Grid, check_finite, read_floats
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import repack_words
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.codes import UNIT
from octavo.weights.forms import Groups, TableWeight, Weight
from octavo.weights.fp4 import E2M1_TABLE, MXFP4_GROUP, NVFP4_GROUP, widen_e4m3, widen_e8m0
from octavo.weights.rows import convert_rows
from octavo.weights.stored import BlockFormat, Blocks, StoredWeight

_MXFP4_BYTES = MXFP4_GROUP // 2


class Mxfp4:
    """gpt-oss's scheme, in which only the stacks of experts are quantised."""

    names = frozenset({"mxfp4", "gpt_oss_mxfp4"})

    def __init__(self, settings: Settings) -> None:
        self.description: str | None = "mxfp4"

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        return f"{module}_blocks" in files or f"{module}_scales" in files

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        shape = (part.outputs, math.ceil(part.inputs / MXFP4_GROUP), _MXFP4_BYTES)
        return read_mxfp4(files, f"{module}_blocks", shape, f"{module}_scales", part)


def pairs_shape(part: Part) -> tuple[int, int]:
    return part.outputs, math.ceil(part.inputs / 2)


def read_pairs(files: TensorFiles, name: str, part: Part) -> Tensor:
    return files.read(name, pairs_shape(part), [torch.uint8])


def read_mxfp4(files: TensorFiles, pairs_name: str, shape: tuple[int, ...], scales_name: str, part: Part) -> Weight:
    """`shape` is that of the pairs of codes."""

    def read() -> Weight:
        pairs = files.read(pairs_name, shape, [torch.uint8]).flatten(1)
        scales = widen_e8m0(Grid(1, MXFP4_GROUP).read(files, scales_name, part, [torch.uint8]).values)
        check_finite(files, scales_name, scales)
        return _weight(pairs, Groups(scales, MXFP4_GROUP, "e8m0"), part)

    codes, exponents = files.locate(pairs_name), files.locate(scales_name)
    is_plain = (codes.shape, exponents.shape) == (shape, (part.outputs, part.inputs / MXFP4_GROUP))
    if not (is_plain and codes.dtype == exponents.dtype == torch.uint8):
        return read()
    if widened(part.columns, MXFP4_GROUP) != part.columns:
        return read()
    row, block = part.rows.start, part.columns.start // MXFP4_GROUP
    pieces = codes.piece(row, block * _MXFP4_BYTES), exponents.piece(row, block)
    return StoredWeight(Blocks(_MXFP4_FORMAT, pieces, part.height, part.width), read)


def _decode_mxfp4(blocks: Tensor) -> Weight:
    scales = Groups(widen_e8m0(blocks[:, _MXFP4_BYTES:]), MXFP4_GROUP, "e8m0")
    return _weight(blocks[:, :_MXFP4_BYTES], scales, Part.of(len(blocks), MXFP4_GROUP))


_MXFP4_FORMAT = BlockFormat(MXFP4_GROUP, (_MXFP4_BYTES, 1), _decode_mxfp4)


def read_nvfp4(
    files: TensorFiles, pairs: Tensor, scales_name: str, factor_name: str, part: Part, *, divides: bool
) -> Weight:
    """The whole matrix is multiplied by one more number, or divided by it."""
    octets = Grid(1, NVFP4_GROUP).read(files, scales_name, part, [torch.float8_e4m3fn]).values.view(torch.uint8)
    if (octets & 0x7F).max() == 0x7F:
        raise files.damaged(scales_name, "holds a value that is not finite")
    factor = read_floats(files, factor_name, None).float()
    if factor.numel() != 1:
        raise files.wrong_shape(factor_name, factor.shape, [1])
    if divides and not (factor := 1 / factor).isfinite():
        raise files.damaged(factor_name, "is zero")
    weight = _weight(pairs, Groups(widen_e4m3(octets), NVFP4_GROUP, "e4m3"), part)
    return weight.scaled(factor.reshape(1).expand(part.height))


def _weight(pairs: Tensor, scales: Groups, part: Part) -> Weight:
    columns = plan_columns(part, scales.size)
    pairs = pairs[part.rows, covering(columns.window, 2)]

    def convert(rows: slice) -> list[Tensor]:
        # A copy, since the file's bytes may start anywhere in a word.
        padded = pairs.new_zeros(rows.stop - rows.start, math.ceil(2 * pairs.shape[1] / UNIT) * UNIT // 2)
        padded[:, : pairs.shape[1]] = pairs[rows]
        return [repack_words(padded.view(torch.int32), 4)]

    return TableWeight(
        codes=convert_rows(part.height, part.inputs, convert)[0],
        table=torch.tensor(E2M1_TABLE),
        inputs=part.width,
        scales=(columns.selection.select_groups(scales),),
        input_order=columns.selection.input_order,
    )
