"""GLM-4.5 and its successors with the same attention."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    DRAFT_HEAD,
    EXPERTS,
    HEAD_NORMS,
    MLP,
    POST_ATTENTION_NORM,
    SIGMOID_ROUTING,
    Architecture,
    feed_forward,
    read_experts,
    read_partial_rope,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_NAMES = {
    **ATTENTION,
    **HEAD_NORMS,
    **POST_ATTENTION_NORM,
    **DRAFT_HEAD,
    **MLP,
    **EXPERTS,
    **feed_forward("mlp.shared_experts", "_shexp"),
    **in_layers({"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}),
}


def _glm4_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    keys.require("expert_gating_func", SIGMOID_ROUTING, 0)
    config |= {
        **read_experts(keys, tensors, "n_routed_experts"),
        "n_shared_experts": keys.get("expert_shared_count", int),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_group": keys.find("expert_group_count", int) or 1,
        "topk_group": keys.find("expert_group_used_count", int) or 1,
        "routed_scaling_factor": keys.find("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "partial_rotary_factor": read_partial_rope(keys, config["head_dim"]),
        "attention_bias": tensors.has("attn_q.bias"),
        "use_qk_norm": tensors.has("attn_q_norm.weight"),
    }


GLM4_MOE = Architecture("glm4_moe", Layout(_NAMES), _glm4_moe, has_draft_layers=True)
