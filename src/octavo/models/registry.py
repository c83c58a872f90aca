"""Leads from a config's `model_type` to its family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from octavo.errors import CheckpointError
from octavo.models.config_reader import ConfigReader
from octavo.models.families import (
    gemma2,
    gemma3,
    gpt2,
    idefics3,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen2_vl,
    qwen3,
    qwen3_moe,
)
from octavo.models.interface import ModelSpec

FAMILIES: dict[str, Callable[[ConfigReader], ModelSpec]] = {
    "gemma2": gemma2.describe,
    "gemma3": gemma3.describe_text_part,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "idefics3": idefics3.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
    "qwen2_vl": qwen2_vl.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smolvlm": idefics3.describe,
}
GENERATOR_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def describe_model(values: dict[str, Any], max_model_len: int | None = None) -> ModelSpec:
    config = ConfigReader(values, max_model_len)
    describe = config.choice("model_type", None, FAMILIES)
    require_generator(values)
    return describe(config)


def require_generator(values: dict[str, Any]) -> None:
    architectures = values.get("architectures")
    if architectures and not any(str(name).endswith(GENERATOR_SUFFIXES) for name in architectures):
        raise CheckpointError(f"{architectures[0]} does not generate text. Give a ...ForCausalLM checkpoint.")
