"""What an architecture consists of, and the names and keys that several share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

# A divisor of this size stands for a frequency of 0.
_ENDLESS = 1e20
# Of `expert_gating_func`.
SIGMOID_ROUTING = 2


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layout: Layout
    # Adds the family's own values to a config that has those that all share.
    complete: Callable[[Config, Keys, TensorTable], None] = lambda config, keys, tensors: None
    # Whether `block_count` may count layers at the end that only draft tokens (MTP).
    has_draft_layers: bool = False
    is_encoder: bool = False
    # The starts of the names of tensors that are not read.
    unused: tuple[str, ...] = ()


_PARTS = {part: f"{part}_proj" for part in ("gate", "up", "down")}
NUMBERED_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}


def feed_forward(module: str, ending: str = "", parts: Mapping[str, str] = _PARTS) -> dict[str, str]:
    return in_layers({f"{module}.{name}": f"ffn_{part}{ending}" for part, name in parts.items()})


SHARED = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    **in_layers(
        {"input_layernorm": "attn_norm", "self_attn.o_proj": "attn_output", "post_attention_layernorm": "ffn_norm"}
    ),
}
ATTENTION = SHARED | in_layers({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"})
HEAD_NORMS = in_layers({f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"})
# Newer architectures keep this norm's name.
POST_ATTENTION_NORM = in_layers({"post_attention_layernorm": "post_attention_norm"})
# What a layer that drafts tokens has beside a block's usual parts.
DRAFT_HEAD = in_layers(
    {name: f"nextn.{name.replace('.', '_')}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")}
)
MLP = feed_forward("mlp")
EXPERTS = in_layers({"mlp.gate": "ffn_gate_inp"}) | feed_forward("mlp.experts.{}", "_exps")


def less_one(weight: torch.Tensor) -> torch.Tensor:
    """Transformers stores some families' norms less one."""
    return weight - 1


def read_experts(keys: Keys, tensors: TensorTable, count_name: str = "num_experts") -> Config:
    # Early converters and Ollama's state no width.
    width = keys.size("expert_feed_forward_length", tensors.shape("ffn_down_exps.weight")[-1])
    return {**read_expert_counts(keys, count_name), "moe_intermediate_size": width}


def read_expert_counts(keys: Keys, count_name: str = "num_local_experts") -> Config:
    return {count_name: keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def read_window(keys: Keys, default: int = 0) -> int | None:
    """A window of 0 is none."""
    return keys.get("attention.sliding_window", int, default) or None


def read_window_pattern(keys: Keys, layer_count: int, period: int | None, *, starts_full: bool = False) -> list[bool]:
    """Which layers have a window. A number is the distance between those that have none."""
    key = "attention.sliding_window_pattern"
    entries = enumerate(keys.per_layer(key, layer_count, period))
    if isinstance(keys.peek(key), list):
        return [bool(entry) for _, entry in entries]
    return [not entry or (layer + (not starts_full)) % entry != 0 for layer, entry in entries]


def layer_types(has_window: Sequence[bool]) -> list[str]:
    return ["sliding_attention" if windowed else "full_attention" for windowed in has_window]


def read_partial_rope(keys: Keys, head_size: int, default: float = 1.0) -> float:
    return _fraction(keys.size("rope.dimension_count", int(head_size * default)), head_size)


def read_mrope(config: Config, keys: Keys) -> None:
    """The file has a fourth section, for an axis that these models lack."""
    key = "rope.dimension_sections"
    keys.require("rope.mrope_interleaved", True)
    if sections := keys.find(key, list):
        if any(sections[3:]):
            raise keys.refusal(key, "only three sections")
        config["rope_scaling"] = {
            "rope_type": "default",
            **config.get("rope_scaling", {}),
            "mrope_section": sections[:3],
            "mrope_interleaved": True,
        }


def read_two_ropes(config: Config, keys: Keys, tensors: TensorTable) -> None:
    """The windowed layers' rope, and the full layers' proportional one, which is stored as divisors."""
    name, head_size = "rope_freqs.weight", config["head_dim"]
    tensors.shape(name)
    scaling = config.pop("rope_scaling")
    divisors = scaling.pop("frequency_divisors")
    if scaling:
        raise keys.refusal("rope.scaling.factor", "no scaling beside a proportional rope")
    rotated = divisors.count(1)
    if len(divisors) != head_size // 2 or not rotated or not all(value > _ENDLESS for value in divisors[rotated:]):
        raise tensors.files.fault(name, f"is not a proportional rope for heads of {head_size}")
    full = {"rope_theta": config["rope_theta"], "partial_rotary_factor": _fraction(2 * rotated, head_size)}
    config["rope_parameters"] = {
        "full_attention": {"rope_type": "proportional", **full},
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 10_000.0)},
    }


def _fraction(part: int, whole: int) -> float:
    """Its product with `whole` is rounded down, and must give `part` again."""
    fraction = part / whole
    return fraction if whole * fraction >= part else math.nextafter(fraction, math.inf)
