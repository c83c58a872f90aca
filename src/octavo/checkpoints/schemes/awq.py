"""AWQ's GEMM layout: [inputs, outputs], with eight outputs to a word."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo.checkpoints.part import Part, covering, shifted, widened
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.groups import read_transposed_scales, zero_points
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import as_bytes, word_count
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.codes import pack_codes
from octavo.weights.forms import IntegerWeight, Weight
from octavo.weights.rows import convert_rows


class Awq:
    names = frozenset({"awq", "awq_marlin", "auto_awq"})

    def __init__(self, settings: Settings) -> None:
        settings.choice("bits", "w_bit", among=[4], default=4)
        settings.choice("version", "checkpoint_format", "format", among=["gemm"], default="gemm")
        if settings.values.get("backend") == "llm-awq":
            raise settings.refuse("backend", "it packs its codes otherwise than AutoAWQ")
        self._group_size = settings.group_size("group_size", "q_group_size", default=128)
        self.description: str | None = "awq 4-bit"

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        return f"{module}.qweight" in files or f"{module}.scales" in files

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        size = self._group_size or part.inputs
        groups, width = math.ceil(part.inputs / size), word_count(part.outputs, 4)
        words = files.read(f"{module}.qweight", (part.inputs, width), [torch.int32])
        zeros = files.read(f"{module}.qzeros", (groups, width), [torch.int32])
        columns = plan_columns(part, size)
        words = words[columns.window]

        def convert(rows: slice) -> list[Tensor]:
            return [pack_codes(_unpack(words, shifted(rows, part.rows.start)), 4)]

        return IntegerWeight(
            scales=(read_transposed_scales(files, f"{module}.scales", part, size, columns.selection),),
            codes=convert_rows(part.height, len(words), convert)[0],
            bits=4,
            inputs=part.width,
            zero_points=zero_points(_unpack(zeros, part.rows), size, columns.selection),
            input_order=columns.selection.input_order,
        )


def _unpack(words: Tensor, rows: slice) -> Tensor:
    """[columns, outputs / 8] of int32 -> [rows, columns] of uint8"""
    octets = as_bytes(words[:, covering(rows, 8)]).T.contiguous()
    # The nibbles of a word hold the outputs 0, 2, 4, 6, 1, 3, 5, 7: output 4h + 2n + p is nibble n of byte 2p + h.
    octets = octets.unflatten(0, (-1, 2, 2)).transpose(1, 2)  # [words, h, p, columns]
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(0, 3)[shifted(rows, -widened(rows, 8).start)]
