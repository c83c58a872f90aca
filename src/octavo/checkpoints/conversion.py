"""Converts a checkpoint's float matrices as they are read, for `--dtype` and `--quantization`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from octavo.checkpoints.checkpoint import FoundModel
from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.weights.forms import FloatWeight, Weight
from octavo.weights.quantize import INT8_BITS, QUANTIZERS, Quantizer, to_int8

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass(frozen=True)
class Conversion:
    # What the config says that the floats are.
    stored_dtype: torch.dtype
    # None keeps each matrix in its own type.
    asked_dtype: torch.dtype | None
    stored_scheme: str | None
    # A key of `QUANTIZERS`.
    asked_scheme: str | None

    @property
    def dtype(self) -> torch.dtype:
        return self.asked_dtype or self.stored_dtype

    @property
    def description(self) -> str:
        if self.asked_scheme:
            return f"quantised to {self.asked_scheme} while loading"
        return self.stored_scheme or str(self.dtype).removeprefix("torch.")

    def estimate_bytes(self, stored_bytes: int, vocabulary_values: int = 0) -> int:
        """The vocabulary's matrices are quantised less, and hold over half the values of some small models."""
        if self.stored_scheme:
            return stored_bytes
        values, float_bits = stored_bytes / self.stored_dtype.itemsize, 8 * self.dtype.itemsize
        if (quantizer := self._quantizer) is None:
            return int(values * float_bits / 8)
        vocabulary_bits = INT8_BITS if quantizer.has_int8_vocabulary else float_bits
        return int(((values - vocabulary_values) * quantizer.layer_bits + vocabulary_values * vocabulary_bits) / 8)

    def convert(self, weight: Weight, *, is_vocabulary: bool = False) -> Weight:
        if not isinstance(weight, FloatWeight):
            return weight
        if self._quantizer and not is_vocabulary:
            return self._quantizer.layers(weight)
        if self._quantizer and self._quantizer.has_int8_vocabulary:
            return to_int8(weight)
        return weight if self.asked_dtype in (None, weight.dtype) else FloatWeight(weight.values.to(self.asked_dtype))

    @property
    def _quantizer(self) -> Quantizer | None:
        return QUANTIZERS.get(self.asked_scheme or "")


def plan_conversion(arguments: EngineArgs, model: FoundModel) -> Conversion:
    config, name = model.source.config, model.source.name
    asked = arguments.quantization or ("bitsandbytes" if arguments.load_format == "bitsandbytes" else None)
    if arguments.load_format == "bitsandbytes" and asked != "bitsandbytes":
        raise ConfigurationError(f"load_format is bitsandbytes, but quantization is {asked}. Drop one of them.")
    if asked in model.scheme_names:
        asked = None
    if asked is not None and model.scheme is not None:
        raise ConfigurationError(f"{name} is already quantised ({model.scheme}). Drop --quantization {asked}.")
    if asked is not None and asked not in QUANTIZERS:
        raise ConfigurationError(
            f"{name} holds floats, which Octavo cannot quantise to {asked!r}. While loading, it quantises to "
            f"{', '.join(QUANTIZERS)}. A checkpoint that is already quantised needs no flag."
        )
    return Conversion(_stored_dtype(config, model.scheme), _DTYPES.get(arguments.dtype), model.scheme, asked)


def _stored_dtype(config: Mapping[str, Any], scheme: str | None) -> torch.dtype:
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and (name := part.get("dtype") or part.get("torch_dtype")):
            return _DTYPES.get(str(name), torch.float32)
    # gpt-oss's published config names none.
    return torch.bfloat16 if scheme == "mxfp4" else torch.float32
