"""GPT-2."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures.common import (
    Architecture,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_LAYER = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_NAMES = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
    **in_layers(_LAYER, "transformer.h"),
}
_SIZES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


def _gpt2(config: Config, keys: Keys, tensors: TensorTable) -> None:
    # It has no rope.
    keys.find("rope.dimension_count", int)
    config |= {name: config.get(usual_name) for name, usual_name in _SIZES.items()}
    config |= keys.translate({"layer_norm_epsilon": ("attention.layer_norm_epsilon", float)})


GPT2 = Architecture("gpt2", Layout(_NAMES), _gpt2)
