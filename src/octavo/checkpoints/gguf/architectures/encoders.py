"""BERT, Nomic's BERT and ModernBERT. RoBERTa's files are BERT's, less the positions that it skips."""

from __future__ import annotations

import math

from octavo.checkpoints.gguf.architectures.common import (
    Architecture,
    layer_types,
    read_window,
    read_window_pattern,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_BERT_LAYER = {
    **{f"attention.self.{name}": f"attn_{name[0]}" for name in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_BERT = {**_EMBEDDINGS, "embeddings.position_embeddings": "position_embd", **in_layers(_BERT_LAYER, "encoder.layer")}
_NOMIC_LAYER = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}
_MODERN_LAYER = {
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
}
_MODERN = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "final_norm": "output_norm",
    **in_layers(_MODERN_LAYER, "layers"),
}


def _read_epsilon(config: Config, keys: Keys) -> float:
    keys.require("attention.causal", False)
    # The converter takes ModernBERT's `norm_eps` for that of an RMS norm.
    return keys.get("attention.layer_norm_epsilon", float, config.pop("rms_norm_eps", None))


def _bert(config: Config, keys: Keys, tensors: TensorTable) -> None:
    types = math.prod(tensors.shape("token_types.weight")[:-1])
    config |= {"layer_norm_eps": _read_epsilon(config, keys), "type_vocab_size": types}


def _modern_bert(config: Config, keys: Keys, tensors: TensorTable) -> None:
    pattern = read_window_pattern(keys, config["num_hidden_layers"], 3, starts_full=True)
    window = read_window(keys)
    bases = {"full": config.pop("rope_theta"), "sliding": keys.get("rope.freq_base_swa", float, 10_000.0)}
    scaling = config.pop("rope_scaling", {"rope_type": "default"})
    config |= {
        "norm_eps": _read_epsilon(config, keys),
        "local_attention": window,
        "layer_types": layer_types([bool(window) and windowed for windowed in pattern]),
        "rope_parameters": {f"{kind}_attention": {**scaling, "rope_theta": base} for kind, base in bases.items()},
        "hidden_activation": keys.get("hidden_activation", str, "gelu"),
        "norm_bias": tensors.has("output_norm.bias"),
        "attention_bias": tensors.has("attn_qkv.bias"),
        "mlp_bias": tensors.has("ffn_up.bias"),
    }


BERT = Architecture("bert", Layout(_BERT), _bert, is_encoder=True)
NOMIC_BERT = Architecture("nomic_bert", Layout(_EMBEDDINGS | in_layers(_NOMIC_LAYER, "layers")), _bert, is_encoder=True)
# A file that was made from a masked language model keeps a part of its head.
MODERN_BERT = Architecture("modernbert", Layout(_MODERN), _modern_bert, is_encoder=True, unused=("cls.",))
