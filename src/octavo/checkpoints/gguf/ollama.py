"""Restates the keys of Ollama's converter as llama.cpp's converter writes them."""

from __future__ import annotations

from typing import Any

from octavo.checkpoints.gguf.header import Metadata

# Ollama keeps the vision and audio towers, and the layers that draft tokens, in the text model's file.
OTHER_PARTS = ("v.", "mm.", "a.", "model.vision_tower.", "mtp.")

# After the architecture's name. Ollama's -> llama.cpp's.
_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
# Its engine knows these by the architecture, so its files may name none.
_PRE_TOKENIZERS = {
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("qwen3next", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
}
# The 4B, 12B and 27B models.
_SCALED_GEMMA3_LAYERS = (34, 48, 62)


def restate_keys(metadata: Metadata) -> Metadata:
    """llama.cpp's own files come back as they are."""
    prefix, values = metadata.get("general.architecture", str, ""), dict(metadata.values)
    if prefix == "gptoss":
        prefix, values = "gpt-oss", _restate_gpt_oss(values)
    if prefix == "gemma3" and ("gemma3.rope.local.freq_base" in values or "gemma3.rope.freq_base" not in values):
        # Ollama's engine makes both of these corrections too. Its converter once wrote a cap where the model had none.
        if "gemma3.rope.global.freq_base" in values and values.get("gemma3.final_logit_softcapping") == 30:
            del values["gemma3.final_logit_softcapping"]
        # It writes no linear scaling.
        if values.get("gemma3.block_count") in _SCALED_GEMMA3_LAYERS:
            values.setdefault("gemma3.rope.scaling.factor", 8.0)
    if prefix == "gemma4" and values.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in values:
        values["tokenizer.ggml.model"] = "gemma4"
    if prefix in _PRE_TOKENIZERS and values.get("tokenizer.ggml.pre", "default") == "default":
        values["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[prefix]
    for theirs, usual in _RENAMED.items():
        if f"{prefix}.{theirs}" in values:
            values.setdefault(f"{prefix}.{usual}", values[f"{prefix}.{theirs}"])
    return Metadata(metadata.file, values)


def _restate_gpt_oss(values: dict[str, Any]) -> dict[str, Any]:
    values = {key.replace("gptoss.", "gpt-oss.", 1): value for key, value in values.items()}
    values.setdefault("gpt-oss.rope.scaling.type", "yarn")
    # It writes 0 for a config that has the length only among its rope parameters.
    length = "gpt-oss.rope.scaling.original_context_length"
    return values | {"general.architecture": "gpt-oss", length: values.get(length) or 4096}
