"""gpt-oss."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    POST_ATTENTION_NORM,
    Architecture,
    feed_forward,
    layer_types,
    read_experts,
    read_window_pattern,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, fused_qkv, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_LAYOUT = Layout(
    {
        **ATTENTION,
        **POST_ATTENTION_NORM,
        **feed_forward("mlp.experts.{}", "_exps"),
        **in_layers({"self_attn.sinks": "attn_sinks.weight", "mlp.router": "ffn_gate_inp"}),
    },
    # Only Ollama's first files join the gate and up rows, in an order and a type of their own.
    fusions=(fused_qkv(),),
    other_names={
        "blk.{}.attn_out": "blk.{}.attn_output",
        "blk.{}.attn_sinks": "blk.{}.attn_sinks.weight",
        "blk.{}.ffn_norm": "blk.{}.post_attention_norm",
    },
)


def _gpt_oss(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= read_experts(keys, tensors, "num_local_experts")
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    config |= {
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": layer_types(read_window_pattern(keys, config["num_hidden_layers"], 2)),
        "attention_bias": tensors.has("attn_q.bias"),
    }
    # Without this, the config would stand for the published models' scaling.
    scaling = config.setdefault("rope_scaling", {"rope_type": "default"})
    if scaling.get("rope_type") == "yarn":
        # The published models do not truncate, and most of their files are older than that key.
        scaling.setdefault("truncate", False)


GPT_OSS = Architecture("gpt_oss", _LAYOUT, _gpt_oss)
