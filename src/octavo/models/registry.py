"""Leads from a config's `model_type` to its family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from octavo.errors import CheckpointError
from octavo.models.config_reader import ConfigReader
from octavo.models.families import (
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    idefics3,
    lfm2,
    lfm2_moe,
    lfm3,
    llama,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen2_moe,
    qwen2_vl,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from octavo.models.interface import ModelSpec

FAMILIES: dict[str, Callable[[ConfigReader], ModelSpec]] = {
    "gemma2": gemma2.describe,
    "gemma3": gemma3.describe_text_part,
    "gemma3_text": gemma3.describe,
    "gemma4": gemma4.describe_text_part,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": gemma4.describe_text_part,
    "gemma4_unified_text": gemma4.describe_unified,
    "glm4_moe": glm4_moe.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granitemoe.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "idefics3": idefics3.describe,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2_moe.describe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mistral3": mistral3.describe,
    "mixtral": mixtral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
    "qwen2_moe": qwen2_moe.describe,
    "qwen2_vl": qwen2_vl.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe_text_part,
    "qwen3_5_moe": qwen3_5_moe.describe_text_part,
    "qwen3_5_moe_text": qwen3_5_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen3_vl": qwen3_vl.describe_text_part,
    "qwen3_vl_moe": qwen3_vl.describe_text_part,
    "qwen3_vl_moe_text": qwen3_vl.describe_text_part,
    "qwen3_vl_text": qwen3_vl.describe_text_part,
    "smollm3": smollm3.describe,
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
