"""GPTQ: [inputs, outputs], with codes packed along the inputs and zero points along the outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from octavo.checkpoints.part import Part, covering, shifted, widened
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.groups import read_transposed_scales, sort_by_group, zero_points
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.schemes.words import as_bytes, read_words, unpack_range, word_count
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import IntegerWeight, Weight

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_CENTRED_BYTES = {4: 0x88, 8: 0x80}


@dataclass(frozen=True)
class _Layout:
    bits: int
    group_size: int | None
    is_reordered: bool
    is_symmetric: bool


class Gptq:
    names = frozenset({"gptq", "gptq_marlin", "auto_gptq", "marlin"})

    def __init__(self, settings: Settings) -> None:
        if settings.get("is_marlin_format", kind=bool, default=False):
            raise settings.refuse("is_marlin_format", "its codes are shuffled for one GPU kernel")
        if settings.values.get("adapter"):
            raise settings.refuse("adapter", "its weights need that correction")
        version = settings.choice("checkpoint_format", "format", among=["gptq", "gptq_v2"], default="gptq")
        self._stores_zero_less_one = version == "gptq"
        self._layout = _read_layout(settings)
        # The first pattern that matches a module applies. One that starts with "-:" leaves it as floats.
        dynamic = settings.part("dynamic")
        self._overrides = [
            (
                settings.compile(pattern.removeprefix("+:")),
                _read_layout(Settings(settings.method, {**settings.values, **dynamic.part(pattern).values})),
            )
            for pattern in dynamic.values
            if not pattern.startswith("-:")
        ]
        widths = sorted({self._layout.bits, *(layout.bits for _, layout in self._overrides)})
        self.description: str | None = "gptq " + " and ".join(f"{bits}-bit" for bits in widths)

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        return f"{module}.qweight" in files or f"{module}.scales" in files

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        layout = next((layout for pattern, layout in self._overrides if pattern.match(module)), self._layout)
        outputs, inputs = part.outputs, part.inputs
        bits, size = layout.bits, layout.group_size or inputs
        groups = math.ceil(inputs / size)
        words = files.read(f"{module}.qweight", (word_count(inputs, bits), outputs), [torch.int32])
        zeros = files.read(f"{module}.qzeros", (groups, word_count(outputs, bits)), [torch.int32])
        zeros = zeros[:, covering(part.rows, 32 // bits)]
        # Qwen3.5's checkpoints name no version, and yet store a symmetric zero point as it is.
        is_centred = layout.is_symmetric and bool(as_bytes(zeros).eq(_CENTRED_BYTES[bits]).all())
        if self._stores_zero_less_one and not is_centred:
            # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
            zeros = zeros + _ONE_IN_EACH_FIELD[bits]
        zeros = unpack_range(zeros, bits, shifted(part.rows, -widened(part.rows, 32 // bits).start))
        order, index = None, f"{module}.g_idx"
        if index in files or (layout.is_reordered and groups > 1):
            order = sort_by_group(files, index, files.read(index, (inputs,), [torch.int32, torch.int64]), size)
        columns = plan_columns(part, size, order)
        return IntegerWeight(
            scales=(read_transposed_scales(files, f"{module}.scales", part, size, columns.selection),),
            codes=read_words(words.T[part.rows], bits, columns),
            bits=bits,
            inputs=part.width,
            zero_points=zero_points(zeros.T, size, columns.selection),
            input_order=columns.selection.input_order,
        )


def _read_layout(settings: Settings) -> _Layout:
    settings.choice("pack_dtype", among=["int32"], default="int32")
    return _Layout(
        settings.choice("bits", "wbits", among=[4, 8]),
        settings.group_size("group_size", default=-1),
        settings.get("desc_act", kind=bool, default=False),
        settings.values.get("sym") is True,
    )
