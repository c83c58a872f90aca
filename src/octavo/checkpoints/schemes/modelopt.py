"""NVIDIA's ModelOpt. Of its formats, those with FP8 or NVFP4 weights are read, alone or mixed."""

from __future__ import annotations

from octavo.checkpoints.part import Part
from octavo.checkpoints.schemes.fp4 import read_nvfp4, read_pairs
from octavo.checkpoints.schemes.fp8 import Fp8
from octavo.checkpoints.schemes.scheme import Settings
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.weights.forms import Weight
from octavo.weights.fp4 import NVFP4_GROUP

# By `quant_algo`: the settings of `Fp8` that describe the same tensors.
_AS_FP8: dict[str, Settings] = {
    "fp8": Settings("fp8", {}),
    "fp8_per_channel_per_token": Settings("fbgemm_fp8", {}),
    "fp8_pb_wo": Settings("fp8", {"weight_block_size": [128, 128]}),
}
# They differ only in what becomes of the activations.
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_MIXED = "mixed_precision"


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        algorithms = _read_algorithms(settings)
        fp8 = [name for name in algorithms if name in _AS_FP8]
        if len(fp8) > 1:
            raise settings.refuse("quantized_layers", f"it must not mix {' and '.join(fp8)}")
        self._fp8 = Fp8(_AS_FP8[fp8[0] if fp8 else "fp8"])
        self._has_nvfp4, self._has_fp8 = len(fp8) < len(algorithms), bool(fp8)
        self.description = f"modelopt {' and '.join(algorithms)}" if algorithms else None
        others = ["modelopt_fp4", "modelopt_mixed", "nvfp4"] if self._has_nvfp4 else ["fp8"] if fp8 else []
        self.names = frozenset({"modelopt", *others})

    def is_quantized(self, files: TensorFiles, module: str) -> bool:
        return files.holds_codes(f"{module}.weight")

    def read(self, files: TensorFiles, module: str, part: Part) -> Weight:
        factor = f"{module}.weight_scale_2"
        if not self._has_nvfp4 or (self._has_fp8 and factor not in files):
            return self._fp8.read(files, module, part)
        pairs = read_pairs(files, f"{module}.weight", part)
        return read_nvfp4(files, pairs, f"{module}.weight_scale", factor, part, divides=False)


def _read_algorithms(settings: Settings) -> list[str]:
    # A checkpoint may have scales for the cache, and no quantised weights.
    if settings.values.get("quant_algo", "") is None:
        return []
    parts = [settings]
    if settings.choice("quant_algo", among=[*_AS_FP8, *_NVFP4, _MIXED]) == _MIXED:
        layers = settings.part("quantized_layers")
        parts = [layers.part(name) for name in layers.values]
        if not parts:
            raise settings.refuse("quantized_layers", "mixed precision needs it")
    algorithms = set()
    for part in parts:
        algorithms.add(algorithm := part.choice("quant_algo", among=[*_AS_FP8, *_NVFP4]))
        if algorithm in _NVFP4:
            part.choice("group_size", among=[NVFP4_GROUP], default=NVFP4_GROUP)
    return sorted(algorithms)
