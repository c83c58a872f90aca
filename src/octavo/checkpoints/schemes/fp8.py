"""`fp8` and `fbgemm_fp8`: e4m3 weights, with a scale for the matrix, for each row or for each block."""

from __future__ import annotations

import torch

from octavo.checkpoints.part import Part
from octavo.checkpoints.schemes.columns import plan_columns
from octavo.checkpoints.schemes.groups import Grid
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import Float8Weight, Weight


class Fp8:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", among=["e4m3"], default="e4m3")
        settings.choice("activation_scheme", among=["dynamic", "static"], default="dynamic")
        if settings.values.get("weight_block_size") is not None:
            self._grid = Grid(*settings.block_shape("weight_block_size"))
        else:
            self._grid = Grid(1 if settings.method == "fbgemm_fp8" else None, None)
        self.description: str | None = settings.method
        self.names = frozenset({"fp8", settings.method})

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        return files.holds_codes(f"{module}.weight")

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        # Despite its name, the weights are multiplied by either.
        names = [f"{module}.weight_scale", f"{module}.weight_scale_inv"]
        usual = names[self._grid.columns is not None]
        codes = files.read(f"{module}.weight", (part.outputs, part.inputs), [torch.float8_e4m3fn])
        columns = plan_columns(part, self._grid.columns or part.inputs)
        scales = self._grid.read_scales(files, next(filter(files.__contains__, names), usual), part, columns.selection)
        return Float8Weight(
            codes=codes[part.rows, columns.window],
            inputs=part.width,
            scales=(scales,),
            input_order=columns.selection.input_order,
        )
