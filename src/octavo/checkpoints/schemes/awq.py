"""AWQ's GEMM layout: [inputs, outputs], with eight outputs to a word."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from octavo.checkpoints.schemes.groups import read_floats, zero_points
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import as_bytes, word_count
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.codes import pack_codes
from octavo.weights.forms import Groups, IntegerWeight, Weight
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

    def read(self, files: TensorFiles, module: str, outputs: int, inputs: int) -> Weight:
        size = self._group_size or inputs
        groups, width = math.ceil(inputs / size), word_count(outputs, 4)
        words = files.read(f"{module}.qweight", (inputs, width), [torch.int32])
        zeros = files.read(f"{module}.qzeros", (groups, width), [torch.int32])
        scales = read_floats(files, f"{module}.scales", (groups, outputs))

        def convert(rows: slice) -> list[Tensor]:
            return [pack_codes(_unpack(words, rows), 4)]

        return IntegerWeight(
            codes=convert_rows(outputs, inputs, convert)[0],
            bits=4,
            inputs=inputs,
            scales=(Groups(scales.T.contiguous(), size),),
            zero_points=zero_points(_unpack(zeros, slice(0, outputs)), size),
        )


def _unpack(words: Tensor, rows: slice) -> Tensor:
    """[columns, outputs / 8] of int32 -> [rows, columns] of uint8"""
    octets = as_bytes(words[:, rows.start // 8 : word_count(rows.stop, 4)]).T.contiguous()
    # The nibbles of a word hold the outputs 0, 2, 4, 6, 1, 3, 5, 7: output 4h + 2n + p is nibble n of byte 2p + h.
    octets = octets.unflatten(0, (-1, 2, 2)).transpose(1, 2)  # [words, h, p, columns]
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(0, 3)[: rows.stop - rows.start]
