"""Products with packed weights and no Triton: one fused kernel for few rows, and a widening before cuBLAS for many."""

from __future__ import annotations

import torch
from torch import Tensor

from octavo.ops.cuda.nvrtc_modules import WARPS, load_kernels
from octavo.ops.cuda.shapes import require_width
from octavo.ops.cuda.target import Target
from octavo.ops.cuda.weight_arguments import LEVELS, aligned, weight_arguments
from octavo.ops.cuda.widening import WideningProduct
from octavo.ops.interface import Projection

_TILE_ROWS = (1, 2, 4, 8)
_TILE_OUTPUTS = 4 * WARPS
# Widening moves 4 bytes for each weight. A T4 makes about 50 multiply-adds in that time, and a larger GPU more.
_MOST_FUSED_ROWS = 32
_WHOLE_ROW = 1 << 30
_KINDS = {"integer": "kInteger", "table": "kTable", "quartets": "kQuartets", "octets": "kOctets"}
_KERNELS = (*(f"multiply_{rows}" for rows in _TILE_ROWS), "widen")


class NvrtcProduct:
    trial_rows = (*_TILE_ROWS, _MOST_FUSED_ROWS + 1)

    def __init__(self, target: Target, projection: Projection) -> None:
        self._target, self._result_dtype = target, target.result_dtype(projection)
        self._outputs, self._inputs = projection.matrix.shape
        weight = weight_arguments(target, projection.matrix)
        kind, tensors = _KINDS.get(str(weight.constants["KIND"]), "kPlain"), weight.tensors
        self._columns = weight.columns
        self._weight = (*(None if part is None else aligned(part) for part in tensors.values()), weight.columns)
        self._bias = None if projection.bias is None else projection.bias.to(target.device, torch.float32, copy=True)
        # Into inputs that start with a column of zeros.
        self._order = None if weight.input_order is None else weight.input_order + 1
        self._widening = WideningProduct(target, projection, self._widen)

        groups = {f"{level.upper()}_GROUP": int(weight.constants[f"{level.upper()}_GROUP"]) for level in LEVELS}
        codes = torch.float8_e4m3fn if str(weight.constants["KIND"]).startswith("e4m3") else torch.uint8
        constants = {
            "INPUT": target.dtype,
            "RESULT": self._result_dtype,
            "KIND": kind,
            "BITS": weight.constants["BITS"] if kind != "kPlain" else 8,
            "ZERO_POINT": weight.constants["ZERO_POINT"],
            "IS_ALIGNED": weight.columns % 8 == 0,
            **{name.upper(): torch.uint8 if part is None else part.dtype for name, part in tensors.items()},
            **({} if weight.constants["KIND"] == "float" else {"CODES": codes}),
            # No constant depends on the width, so that a model's matrices share one module.
            **{name: _WHOLE_ROW if size == weight.columns else size for name, size in groups.items()},
        }
        *self._multiply, self._widen_rows = load_kernels(target.device, "products.cu", _KERNELS, constants)

    def __call__(self, x: Tensor) -> Tensor:
        require_width(x, self._inputs)
        if self._order is not None:
            x = torch.nn.functional.pad(x, (1, 0)).index_select(1, self._order)
        if (rows := len(x)) > _MOST_FUSED_ROWS:
            return self._widening(x)
        tile = min((rows - 1).bit_length(), len(_TILE_ROWS) - 1)
        result = x.new_empty(rows, self._outputs, dtype=self._result_dtype)
        grid = (-(-rows // _TILE_ROWS[tile]), -(-self._outputs // _TILE_OUTPUTS))
        self._multiply[tile](grid, *self._weight, aligned(x), self._bias, result, rows, self._outputs)
        return result

    def _widen(self, rows: slice) -> Tensor:
        target = self._target
        widened = torch.empty(rows.stop - rows.start, self._columns, dtype=target.dtype, device=target.device)
        self._widen_rows((len(widened),), *self._weight, widened, rows.start)
        return widened
