"""LFM2 and LFM3, in which most layers are short convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.checkpoints.gguf.architectures.common import (
    HEAD_NORMS,
    NUMBERED_PARTS,
    SIGMOID_ROUTING,
    Architecture,
    feed_forward,
    layer_types,
    read_experts,
    read_two_ropes,
    read_window_pattern,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_SHARED = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    **feed_forward("feed_forward", "", NUMBERED_PARTS),
    **in_layers({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}),
    **in_layers({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}),
    **in_layers({f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")}),
}
_LFM2 = {
    **_SHARED,
    "model.embedding_norm": "token_embd_norm",
    **in_layers({"self_attn.out_proj": "attn_output"}),
    **in_layers({f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"}),
}
_EXPERTS = {
    **feed_forward("feed_forward.experts.{}", "_exps", NUMBERED_PARTS),
    **in_layers({"feed_forward.gate": "ffn_gate_inp", "feed_forward.expert_bias": "exp_probs_b.bias"}),
}
_LFM3 = {
    **_SHARED,
    **HEAD_NORMS,
    "model.embedding_norm": "output_norm",
    **in_layers(
        {
            "self_attn.o_proj": "attn_output",
            "self_attn.g_proj": "attn_gate",
            "post_operator_norm": "post_attention_norm",
            "post_ffn_norm": "post_ffw_norm",
        }
    ),
}
_OTHER_NAMES = {"output_norm": "token_embd_norm"}


def _read_layers(config: Config, keys: Keys, tensors: TensorTable, has_window: Sequence[bool]) -> None:
    """A convolution has no KV heads."""
    heads = keys.per_layer("attention.head_count_kv", config["num_hidden_layers"])
    config.pop("rms_norm_eps", None)
    config |= {
        "layer_types": [kind if count else "conv" for kind, count in zip(layer_types(has_window), heads, strict=True)],
        "norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": tensors.has("shortconv.conv.bias"),
    }


def _lfm2(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _read_layers(config, keys, tensors, [False] * config["num_hidden_layers"])
    # Ollama's files may state the width from before its adjustment.
    config |= {"intermediate_size": tensors.shape("ffn_down.weight")[-1], "block_auto_adjust_ff_dim": False}


def _lfm2_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _read_layers(config, keys, tensors, [False] * config["num_hidden_layers"])
    keys.require("expert_gating_func", SIGMOID_ROUTING)
    config |= {
        **read_experts(keys, tensors),
        "num_dense_layers": keys.get("leading_dense_block_count", int, 0),
        "use_expert_bias": tensors.has("exp_probs_b.bias"),
        "routed_scaling_factor": keys.find("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
    }


def _lfm3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _read_layers(config, keys, tensors, read_window_pattern(keys, config["num_hidden_layers"], None))
    read_two_ropes(config, keys, tensors)
    config |= {
        "sliding_window": keys.size("attention.sliding_window"),
        "attention_bias": tensors.has("attn_q.bias"),
        "use_attention_gate": tensors.has("attn_gate.weight"),
        "use_sandwich_norm": tensors.has("post_attention_norm.weight"),
    }


LFM2 = Architecture("lfm2", Layout(_LFM2, other_names=_OTHER_NAMES), _lfm2)
LFM2_MOE = Architecture("lfm2_moe", Layout(_LFM2 | _EXPERTS, other_names=_OTHER_NAMES), _lfm2_moe)
LFM3 = Architecture("lfm3", Layout(_LFM3), _lfm3)
