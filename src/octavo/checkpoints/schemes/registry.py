"""Picks the reader of a model's quantisation scheme from its config files, or refuses the scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from octavo.checkpoints.repository import Repository
from octavo.checkpoints.schemes.awq import Awq
from octavo.checkpoints.schemes.bitsandbytes import Bitsandbytes
from octavo.checkpoints.schemes.compressed_tensors import CompressedTensors
from octavo.checkpoints.schemes.fp4 import Mxfp4
from octavo.checkpoints.schemes.fp8 import Fp8
from octavo.checkpoints.schemes.gptq import Gptq
from octavo.checkpoints.schemes.modelopt import ModelOpt
from octavo.checkpoints.schemes.scheme import Scheme, Settings, UnsupportedSettingError
from octavo.checkpoints.source import read_json
from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError

# By `quant_method`.
_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
_SUPPORTED = (
    "awq (GEMM, 4-bit), gptq (4- and 8-bit), compressed-tensors (FP8, NVFP4, MXFP4, 4- and 8-bit integers), "
    "fp8, fbgemm_fp8, modelopt (FP8, NVFP4), mxfp4, bitsandbytes (NF4, FP4) and GGUF"
)
# AutoGPTQ and AutoAWQ put their settings beside config.json, and at first nowhere else.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FILE = "hf_quant_config.json"


def find_scheme(source: ModelSource, repository: Repository) -> Scheme | None:
    values = _settings_in_config(source)
    for name, usual_method in _SETTINGS_FILES.items():
        if name in repository.files and (not values or _method(values) in _SETTINGS_FILES.values()):
            beside = read_json(repository.fetch([name]) / name)
            method = _method(beside) or ("awq" if "w_bit" in beside else usual_method)
            if not values or method == _method(values):
                values = {**beside, "quant_method": method, **values}
    if _MODELOPT_FILE in repository.files and _method(values) in ("", "modelopt"):
        beside = read_json(repository.fetch([_MODELOPT_FILE]) / _MODELOPT_FILE)
        section = beside["quantization"] if isinstance(beside.get("quantization"), dict) else beside
        values = {**section, **values, "quant_method": "modelopt"}
    if not values:
        return None
    method = _method(values)
    try:
        if method not in _SCHEMES:
            raise UnsupportedSettingError(repr(method) if method else f"a scheme without a name, {values!r:.80}")
        return _SCHEMES[method](Settings(method, values))
    except UnsupportedSettingError as error:
        raise CheckpointError(
            f"{source.name} is quantised with {error}, which Octavo cannot run. It supports {_SUPPORTED}. "
            "Give such a checkpoint, or the unquantised one with --quantization."
        ) from None


def _settings_in_config(source: ModelSource) -> dict[str, Any]:
    for config in (source.config, source.config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(config, dict) and (values := config.get(key)):
                if not isinstance(values, dict):
                    raise CheckpointError(f"In the config of {source.name}, {key} must be an object. Repair it.")
                return values
    return {}


def _method(values: dict[str, Any]) -> str:
    is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")
    return str(values.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "")).lower()
