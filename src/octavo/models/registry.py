"""Leads from a config's `model_type` to its family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from octavo.errors import CheckpointError
from octavo.models.config_reader import ConfigReader
from octavo.models.families import llama, qwen2
from octavo.models.spec import DecoderSpec

FAMILIES: dict[str, Callable[[ConfigReader], DecoderSpec]] = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
}


def describe_model(values: dict[str, Any]) -> DecoderSpec:
    config = ConfigReader(values)
    describe = config.choice("model_type", None, FAMILIES)
    architectures = values.get("architectures")
    if architectures and not any(str(name).endswith("ForCausalLM") for name in architectures):
        raise CheckpointError(f"{architectures[0]} does not generate text. Give a ...ForCausalLM checkpoint.")
    return describe(config)
