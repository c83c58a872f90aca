"""Refuses the keys that would change a GGUF model's results, and that its config has not taken in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.checkpoints.gguf.keys import Keys, require_values
from octavo.checkpoints.gguf.layout import Config

# After the architecture's name -> the values that change nothing. llama.cpp writes 0 or -1 for a key that is not set.
_NEUTRAL: dict[str, Sequence[Any]] = {
    "attention.causal": [True],
    "attention.clamp_kqv": [0],
    "attention.kv_source_map": [],
    "attention.max_alibi_bias": [0],
    "attention.recurrent_layers": [False],
    "attention.rope_pattern": [True],
    "attention.shared_kv_layers": [0],
    "attention.temperature_scale": [0],
    "decision.block_count": [0],
    "embedding_scale": [0, 1],
    "expert_gating_func": [0, 1],
    "expert_group_count": [0, 1],
    "expert_weights_scale": [0, 1],
    "hidden_activation": [],
    "leading_dense_block_count": [0],
    "logit_scale": [0, 1],
    "nextn_predict_layers": [0],
    "residual_scale": [0, 1],
    "rope.freq_scale": [1],
    "rope.scaling.alpha": [0],
    "rope.scaling.attn_factor": [1],
    "rope.scaling.yarn_ext_factor": [1, -1],
    "rope.scaling.yarn_log_multiplier": [0],
    "rope.section_order": ["tyxz"],
    "swiglu_clamp": [0],
    "swiglu_clamp_exp": [0],
    "swiglu_clamp_shexp": [0],
}
# Keys that may have an entry for each layer -> the config's one value for all.
_SIZES = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length_swa": "head_dim",
    "attention.value_length": "head_dim",
    "attention.value_length_swa": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "feed_forward_length": "intermediate_size",
    "rope.dimension_count": "head_dim",
}
# This key means that weights are stored rotated.
_NEUTRAL_FOR_THE_FILE: dict[str, Sequence[Any]] = {"prism.hadamard.version": []}


def refuse_other_settings(keys: Keys, config: Config) -> None:
    head_size, longest = config["head_dim"], config["max_position_embeddings"]
    neutral = {
        **_NEUTRAL,
        **{key: [config[name]] for key, name in _SIZES.items() if name in config},
        "attention.scale": [head_size**-0.5, 0],
        "rope.dimension_count_swa": [head_size * config.get("partial_rotary_factor", 1)],
    }
    if config.get("sliding_window"):
        # As a number, the pattern is the distance between the layers that have no window.
        pattern = "attention.sliding_window_pattern"
        neutral[pattern] = [True] if isinstance(keys.peek(pattern), list) else [0]
        neutral["rope.freq_base_swa"] = [config["rope_theta"]]
    elif not isinstance(window := keys.peek("attention.sliding_window"), int) or window < longest:
        neutral["attention.sliding_window"] = [0]
    for key, values in neutral.items():
        if key not in keys.honoured:
            keys.require(key, *values)
    require_values(keys.metadata, _NEUTRAL_FOR_THE_FILE)
