"""Phi-3 and Phi-4, whose projections are fused in Transformers too."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures.common import (
    SHARED,
    Architecture,
    read_partial_rope,
    read_window,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_NAMES = SHARED | in_layers(
    {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
)


def _phi3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= {
        **keys.translate({"original_max_position_embeddings": ("rope.scaling.original_context_length", int)}),
        "sliding_window": read_window(keys),
        "partial_rotary_factor": read_partial_rope(keys, config["head_dim"]),
    }


PHI3 = Architecture("phi3", Layout(_NAMES), _phi3)
