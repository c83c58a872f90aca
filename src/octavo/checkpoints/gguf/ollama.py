"""Restates the keys of Ollama's converter as llama.cpp's converter writes them."""

from __future__ import annotations

from octavo.checkpoints.gguf.header import Metadata

# After the architecture's name. Ollama's -> llama.cpp's.
_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
# The 4B, 12B and 27B models.
_SCALED_GEMMA3_LAYERS = (34, 48, 62)


def restate_keys(metadata: Metadata) -> Metadata:
    """llama.cpp's own files come back as they are."""
    prefix, values = metadata.get("general.architecture", str, ""), dict(metadata.values)
    if prefix == "gemma3" and ("gemma3.rope.local.freq_base" in values or "gemma3.rope.freq_base" not in values):
        # Ollama's engine makes both of these corrections too. Its converter once wrote a cap where the model had none.
        if "gemma3.rope.global.freq_base" in values and values.get("gemma3.final_logit_softcapping") == 30:
            del values["gemma3.final_logit_softcapping"]
        # It writes no linear scaling.
        if values.get("gemma3.block_count") in _SCALED_GEMMA3_LAYERS:
            values.setdefault("gemma3.rope.scaling.factor", 8.0)
    for theirs, usual in _RENAMED.items():
        if f"{prefix}.{theirs}" in values:
            values.setdefault(f"{prefix}.{usual}", values[f"{prefix}.{theirs}"])
    return Metadata(metadata.file, values)
