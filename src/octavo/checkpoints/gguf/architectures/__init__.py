"""Leads from a file's `general.architecture` to what its tensors and its keys are called in Transformers."""

from __future__ import annotations

from collections.abc import Container

from octavo.checkpoints.gguf.architectures import (
    encoders,
    gemma,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    phi3,
    qwen,
    qwen3_5,
)
from octavo.checkpoints.gguf.architectures.common import Architecture
from octavo.checkpoints.gguf.header import Metadata
from octavo.errors import CheckpointError

ARCHITECTURES = {
    # Mistral's files before Mistral 3 have this architecture too.
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen2moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3vl": qwen.QWEN3_VL,
    "qwen3vlmoe": qwen.QWEN3_VL_MOE,
    # Once the converter has parted its projections, it has the tensors of Qwen3.5.
    "qwen3next": qwen3_5.QWEN3_5_MOE,
    "qwen35": qwen3_5.QWEN3_5,
    "qwen35moe": qwen3_5.QWEN3_5_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "glm4moe": glm4_moe.GLM4_MOE,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "lfm2": lfm.LFM2,
    "lfm2moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "mistral3": llama.MISTRAL3,
    "smollm3": llama.SMOLLM3,
    "phi3": phi3.PHI3,
    "gpt2": gpt2.GPT2,
    "bert": encoders.BERT,
    "nomic-bert": encoders.NOMIC_BERT,
    "modern-bert": encoders.MODERN_BERT,
}


def find_architecture(metadata: Metadata, tensor_names: Container[str]) -> Architecture:
    if metadata.find("general.type", str) in ("adapter", "imatrix", "mmproj"):
        kind = metadata.get("general.type", str)
        raise CheckpointError(f"{metadata.file} holds an {kind}, and not a model. Give the model's own file.")
    name = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.file} has the architecture {name!r}, which Octavo cannot run from GGUF. "
            f"It runs {', '.join(ARCHITECTURES)}. Give the model in the Hugging Face layout instead."
        )
    if "cls.output.weight" in tensor_names and ARCHITECTURES[name].is_encoder:
        raise CheckpointError(
            f"{metadata.file} holds a reranker or a classifier (cls.output.weight), which Octavo cannot run from GGUF. "
            "Give the model in the Hugging Face layout instead."
        )
    if name != "llama" or metadata.get("llama.expert_count", int, 0) < 2:
        return ARCHITECTURES[name]
    return llama.EARLY_MIXTRAL if "blk.0.ffn_up.0.weight" in tensor_names else llama.MIXTRAL
