"""Refuses the keys that would change a GGUF model's results, and that its config cannot express."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.checkpoints.gguf.architectures import Architecture
from octavo.checkpoints.gguf.header import Metadata
from octavo.errors import CheckpointError

# After the architecture's name -> the values that change nothing. llama.cpp writes 0 or -1 for a key that is not set.
_NEUTRAL: dict[str, Sequence[Any]] = {
    "attention.causal": [True],
    "attention.clamp_kqv": [0],
    "attention.max_alibi_bias": [0],
    "attention.rope_pattern": [True],
    "embedding_scale": [0, 1],
    "expert_gating_func": [0, 1],
    "expert_group_count": [0, 1],
    "expert_weights_scale": [0, 1],
    "logit_scale": [0, 1],
    "nextn_predict_layers": [0],
    "residual_scale": [0, 1],
    "rope.freq_scale": [1],
    "rope.scaling.alpha": [0],
    "rope.scaling.yarn_ext_factor": [1, -1],
    "rope.scaling.yarn_log_multiplier": [0],
}
# These keys mean that weights are stored rotated, or that some tokens must never be sampled.
_NEUTRAL_FOR_THE_FILE: dict[str, Sequence[Any]] = {"prism.hadamard.version": [], "tokenizer.ggml.suppress_tokens": []}


def refuse_other_settings(metadata: Metadata, architecture: Architecture, config: dict[str, Any]) -> None:
    prefix, head_size = metadata.get("general.architecture", str), config["head_dim"]
    neutral = {
        **_NEUTRAL,
        "attention.scale": [config.get("query_pre_attn_scalar", head_size) ** -0.5, 0],
        "attention.value_length": [head_size],
        "attention.key_length_swa": [head_size],
        "attention.value_length_swa": [head_size],
        "rope.dimension_count_swa": [head_size * config.get("partial_rotary_factor", 1)],
    }
    if "query_pre_attn_scalar" in config:
        neutral["embedding_scale"] = [config["hidden_size"] ** 0.5, 0]
    if not architecture.rotates_part_of_a_head and prefix != "gpt2":
        neutral["rope.dimension_count"] = [head_size]
    if "long_factor" not in config.get("rope_scaling", {}):
        neutral["rope.scaling.attn_factor"] = [1]
    if config.get("sliding_window"):
        if "layer_types" not in config:
            neutral["attention.sliding_window_pattern"] = [True] if _has_list_pattern(metadata, prefix) else [0]
        if "rope_local_base_freq" not in config:
            neutral["rope.freq_base_swa"] = [config["rope_theta"]]
    elif metadata.get(f"{prefix}.attention.sliding_window", int, 0) < config["max_position_embeddings"]:
        neutral["attention.sliding_window"] = [0]
    require_values(metadata, {f"{prefix}.{key}": values for key, values in neutral.items()} | _NEUTRAL_FOR_THE_FILE)


def require_values(metadata: Metadata, allowed: Mapping[str, Sequence[Any]], remedy: str = "") -> None:
    """A key may be missing. One that has an entry for each layer must have an allowed value in each."""
    for key, values in allowed.items():
        found = metadata.values.get(key, [])
        entries = found if isinstance(found, list) else [found]
        if not all(any(_is_same(entry, value) for value in values) for entry in entries):
            supported = f"only {values[0]!r} there" if values else "no file with that key"
            raise CheckpointError(
                f"In {metadata.file}, {key} is {reprlib.repr(found)}. Octavo runs {supported}. "
                + (remedy or "Give the model in the Hugging Face layout instead.")
            )


def _has_list_pattern(metadata: Metadata, prefix: str) -> bool:
    """As a number, the pattern is the distance between the layers that have no window."""
    return isinstance(metadata.values.get(f"{prefix}.attention.sliding_window_pattern"), list)


def _is_same(found: object, value: Any) -> bool:
    if isinstance(found, float) and not isinstance(value, str):
        return math.isclose(found, value, rel_tol=1e-5)
    return bool(found == value)
