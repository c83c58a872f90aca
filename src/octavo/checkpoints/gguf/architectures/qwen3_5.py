"""Qwen3.5 and its forerunner Qwen3-Next, in which most layers are gated delta nets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    DRAFT_HEAD,
    EXPERTS,
    HEAD_NORMS,
    MLP,
    POST_ATTENTION_NORM,
    Architecture,
    less_one,
    read_experts,
    read_mrope,
    read_partial_rope,
)
from octavo.checkpoints.gguf.architectures.qwen import SHARED_EXPERT, read_shared_expert
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import FUSED_EXPERTS, Config, Fusion, Layout, fused_qkv, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_DELTA_NET = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_MIXERS = {
    **ATTENTION,
    **HEAD_NORMS,
    **POST_ATTENTION_NORM,
    **DRAFT_HEAD,
    **in_layers({f"linear_attn.{name}": stored for name, stored in _DELTA_NET.items()}),
}
_SIZES = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def _qkv_and_z(config: Config) -> Sequence[int]:
    keys, values = (config[f"linear_num_{part}_heads"] * config[f"linear_{part}_head_dim"] for part in ("key", "value"))
    return 2 * keys + values, values


def _grouped_qkvz(config: Config) -> Sequence[int]:
    rows, values = _qkv_and_z(config)
    return (rows - values) // 2, (rows - values) // 2, values, values


def _key_heads(config: Config) -> int:
    return int(config["linear_num_key_heads"])


_LAYOUT = Layout(
    _MIXERS | MLP,
    fusions=(
        # A query's rows come with those of its gate.
        fused_qkv(rows_per_query=2),
        FUSED_EXPERTS,
        Fusion("attn_qkv_gate", ("attn_qkv", "attn_gate"), _qkv_and_z),
        Fusion("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        Fusion("ssm_ba", ("ssm_beta", "ssm_alpha"), group_count=_key_heads),
        # Only in Qwen3-Next's first files.
        Fusion("ssm_in", ("attn_qkv", "attn_gate"), _grouped_qkvz, _key_heads, pieces=(3, 1)),
    ),
    other_names={"blk.{}.ssm_dt": "blk.{}.ssm_dt.bias"},
    restorers={
        "A_log": lambda rates: rates.neg().log(),
        "linear_attn.norm.weight": lambda weight: weight,
        "norm.weight": less_one,
    },
)


def _layer_types(keys: Keys, count: int) -> list[str]:
    if isinstance(keys.peek("attention.recurrent_layers"), list):
        has_attention = [not entry for entry in keys.per_layer("attention.recurrent_layers", count)]
    else:
        period = keys.size("full_attention_interval", 4)
        has_attention = [(layer + 1) % period == 0 for layer in range(count)]
    # Ollama's files give a delta net no KV heads.
    if not all(heads := keys.per_layer("attention.head_count_kv", count, 1)):
        has_attention = list(map(bool, heads))
    return ["full_attention" if attends else "linear_attention" for attends in has_attention]


def _dense(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= {name: keys.size(key) for name, key in _SIZES.items()}
    value_heads = config["linear_num_value_heads"]
    if keys.size("ssm.inner_size") % value_heads:
        raise keys.damaged("ssm.inner_size", f"is no multiple of the {value_heads} value heads")
    config |= {
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "layer_types": _layer_types(keys, config["num_hidden_layers"]),
        "partial_rotary_factor": read_partial_rope(keys, config["head_dim"], 0.25),
        "attention_bias": tensors.has("attn_q.bias"),
    }
    read_mrope(config, keys)
    # The order reaches the columns of the output's matrix, which cannot be moved once they are quantised.
    is_reordered = keys.get("ssm.v_head_reordered", bool, keys.prefix != "qwen3next")
    if is_reordered and value_heads != config["linear_num_key_heads"]:
        config["linear_cycles_key_heads"] = True


def _experts(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _dense(config, keys, tensors)
    keys.require("expert_weights_norm", True)
    config |= read_experts(keys, tensors) | read_shared_expert(keys, tensors)


QWEN3_5 = Architecture("qwen3_5_text", _LAYOUT, _dense, has_draft_layers=True)
_EXPERTS_LAYOUT = replace(_LAYOUT, names=_MIXERS | EXPERTS | SHARED_EXPERT)
QWEN3_5_MOE = Architecture("qwen3_5_moe_text", _EXPERTS_LAYOUT, _experts, has_draft_layers=True)
