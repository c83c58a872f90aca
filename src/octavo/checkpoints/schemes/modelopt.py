"""NVIDIA's ModelOpt. Of its formats, those with FP8 weights are read."""

from __future__ import annotations

from octavo.checkpoints.schemes.fp8 import Fp8
from octavo.checkpoints.schemes.scheme import Settings

# By `quant_algo`: the settings of `Fp8` that describe the same tensors.
_AS_FP8: dict[str, Settings] = {
    "fp8": Settings("fp8", {}),
    "fp8_per_channel_per_token": Settings("fbgemm_fp8", {}),
    "fp8_pb_wo": Settings("fp8", {"weight_block_size": [128, 128]}),
}


class ModelOpt(Fp8):
    def __init__(self, settings: Settings) -> None:
        # A checkpoint may have scales for the cache, and no quantised weights.
        has_floats = settings.values.get("quant_algo", "") is None
        algorithm = "fp8" if has_floats else settings.choice("quant_algo", among=_AS_FP8)
        super().__init__(_AS_FP8[algorithm])
        self.description = None if has_floats else f"modelopt {algorithm}"
        self.names = frozenset({"modelopt"} if has_floats else {"modelopt", "fp8"})
