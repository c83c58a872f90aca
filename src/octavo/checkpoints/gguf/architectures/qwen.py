"""Qwen2 and Qwen3, with and without experts, and the text model of Qwen3-VL."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    MLP,
    Architecture,
    feed_forward,
    read_experts,
    read_mrope,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

SHARED_EXPERT = feed_forward("mlp.shared_expert", "_shexp") | in_layers(
    {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
)


def read_shared_expert(keys: Keys, tensors: TensorTable) -> Config:
    width = keys.size("expert_shared_feed_forward_length", tensors.shape("ffn_down_shexp.weight")[-1])
    return {"shared_expert_intermediate_size": width}


def _qwen2_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= read_experts(keys, tensors) | read_shared_expert(keys, tensors)
    config |= {"qkv_bias": tensors.has("attn_q.bias"), "norm_topk_prob": keys.get("expert_weights_norm", bool, False)}


def _qwen3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config["attention_bias"] = tensors.has("attn_q.bias")


def _qwen3_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _qwen3(config, keys, tensors)
    config |= {**read_experts(keys, tensors), "norm_topk_prob": keys.get("expert_weights_norm", bool, True)}


def _qwen3_vl(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _qwen3(config, keys, tensors)
    read_mrope(config, keys)


def _qwen3_vl_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _qwen3_vl(config, keys, tensors)
    keys.require("expert_weights_norm", True)
    config |= read_experts(keys, tensors)


QWEN2 = Architecture("qwen2", Layout(ATTENTION | MLP))
QWEN2_MOE = Architecture("qwen2_moe", Layout(ATTENTION | EXPERTS | SHARED_EXPERT), _qwen2_moe)
QWEN3 = Architecture("qwen3", Layout(ATTENTION | HEAD_NORMS | MLP), _qwen3)
QWEN3_MOE = Architecture("qwen3_moe", Layout(ATTENTION | HEAD_NORMS | EXPERTS), _qwen3_moe)
QWEN3_VL = Architecture("qwen3_vl_text", QWEN3.layout, _qwen3_vl)
QWEN3_VL_MOE = Architecture("qwen3_vl_moe_text", QWEN3_MOE.layout, _qwen3_vl_moe)
