"""Granite: Llama's or Mixtral's tensors, and four multipliers."""

from __future__ import annotations

from dataclasses import replace

from octavo.checkpoints.gguf.architectures import llama
from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    Architecture,
    feed_forward,
    read_expert_counts,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_EXPERTS = feed_forward("block_sparse_moe.experts.{}", "_exps") | in_layers(
    {"block_sparse_moe.router.layer": "ffn_gate_inp"}
)


def _granite(config: Config, keys: Keys, tensors: TensorTable) -> None:
    # In this architecture, the key turns rope off.
    keys.require("rope.scaling.finetuned", True)
    config |= {
        **llama.read_biases(tensors),
        "attention_multiplier": keys.find("attention.scale", float) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.find("embedding_scale", float) or 1.0,
        "residual_multiplier": keys.find("residual_scale", float) or 1.0,
        "logits_scaling": keys.find("logit_scale", float) or 1.0,
    }


def _granite_moe(config: Config, keys: Keys, tensors: TensorTable) -> None:
    _granite(config, keys, tensors)
    config |= read_expert_counts(keys)


GRANITE = Architecture("granite", llama.LAYOUT, _granite)
GRANITE_MOE = Architecture("granitemoe", replace(llama.LAYOUT, names=ATTENTION | _EXPERTS), _granite_moe)
