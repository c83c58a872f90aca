"""Llama, and the families that have its tensors: Mistral, Mixtral and SmolLM3."""

from __future__ import annotations

from dataclasses import replace

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    MLP,
    NUMBERED_PARTS,
    Architecture,
    feed_forward,
    read_expert_counts,
    read_window,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

LAYOUT = Layout(ATTENTION | MLP, interleaves_rotary_pairs=True)
# Converters leave out the window of Mistral 7B v0.1 and of its fine-tunes. Later releases have none, and another base.
_FIRST_MISTRAL = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rope_theta": 10_000,
}


def read_biases(tensors: TensorTable) -> Config:
    return {"attention_bias": tensors.has("attn_q.bias"), "mlp_bias": tensors.has("ffn_up.bias")}


def _llama(config: Config, keys: Keys, tensors: TensorTable) -> None:
    is_first_mistral = "rope_scaling" not in config and _FIRST_MISTRAL.items() <= config.items()
    config |= read_biases(tensors)
    if window := read_window(keys, 4096 if is_first_mistral else 0):
        config |= {"model_type": "mistral", "sliding_window": window}


def _mixtral(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= {**read_expert_counts(keys), "sliding_window": read_window(keys)}


def _mixtral_layout(ending: str) -> Layout:
    experts = feed_forward("block_sparse_moe.experts.{}", ending, NUMBERED_PARTS)
    return replace(LAYOUT, names=ATTENTION | in_layers({"block_sparse_moe.gate": "ffn_gate_inp"}) | experts)


def _mistral3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    """Mistral Small 3 has this architecture too, and is plain Mistral."""
    config["sliding_window"] = read_window(keys)
    if under := keys.find("rope.scaling.yarn_log_multiplier", float):
        over = keys.get("rope.scaling.mscale", float, 1.0)
        config.setdefault("rope_scaling", {}).update(mscale=over, mscale_all_dim=under)
    if strength := keys.find("attention.temperature_scale", float):
        period = keys.size("rope.scaling.original_context_length")
        scaling = config.setdefault("rope_scaling", {})
        scaling.update(llama_4_scaling_beta=strength, original_max_position_embeddings=period)
    else:
        config["model_type"] = "mistral"


def _smollm3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= read_biases(tensors)
    # Early files leave every fourth layer without rope, as Transformers' default does.
    if isinstance(keys.peek("attention.rope_pattern"), list):
        config["no_rope_layers"] = keys.per_layer("attention.rope_pattern", config["num_hidden_layers"])


LLAMA = Architecture("llama", LAYOUT, _llama)
MIXTRAL = Architecture("mixtral", _mixtral_layout("_exps"), _mixtral)
# With a tensor for each expert.
EARLY_MIXTRAL = replace(MIXTRAL, layout=_mixtral_layout(".{}"))
MISTRAL3 = Architecture("ministral3", LAYOUT, _mistral3)
SMOLLM3 = Architecture("smollm3", LAYOUT, _smollm3)
