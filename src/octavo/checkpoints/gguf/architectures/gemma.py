"""Gemma 2, and the text model of Gemma 3."""

from __future__ import annotations

from dataclasses import replace

from octavo.checkpoints.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    MLP,
    POST_ATTENTION_NORM,
    Architecture,
    layer_types,
    less_one,
    read_window,
    read_window_pattern,
)
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config, Layout, in_layers
from octavo.checkpoints.gguf.tensor_table import TensorTable

NAMES = {
    **ATTENTION,
    **MLP,
    **POST_ATTENTION_NORM,
    **in_layers({"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}),
}
_LAYOUT = Layout(NAMES, restorers={"norm.weight": less_one})


def read_scales(config: Config, keys: Keys, attention_scale: float) -> None:
    keys.require("attention.scale", attention_scale, 0)
    keys.require("embedding_scale", config["hidden_size"] ** 0.5, 0)
    config |= keys.translate({"final_logit_softcapping": ("final_logit_softcapping", float)})


def _read_layers(config: Config, keys: Keys, window: int | None, period: int, layers_of_27b: int) -> None:
    count = config["num_hidden_layers"]
    pattern = read_window_pattern(keys, count, period)
    # No key holds this scale. Only the 27B models do not take it from their head size.
    width = config["hidden_size"] // config["num_attention_heads"] if count == layers_of_27b else config["head_dim"]
    read_scales(config, keys, max(width, 1) ** -0.5)
    config |= {
        "query_pre_attn_scalar": width,
        "sliding_window": window,
        "layer_types": layer_types(pattern if window else [False] * count),
    }


def _gemma2(config: Config, keys: Keys, tensors: TensorTable) -> None:
    config |= keys.translate({"attn_logit_softcapping": ("attn_logit_softcapping", float)})
    _read_layers(config, keys, read_window(keys, 4096), 2, 46)


def _gemma3(config: Config, keys: Keys, tensors: TensorTable) -> None:
    # Ollama's larger models state neither base.
    config["rope_theta"] = keys.get("rope.freq_base", float, 1e6)
    config["rope_local_base_freq"] = keys.get("rope.freq_base_swa", float, 10_000.0)
    _read_layers(config, keys, read_window(keys), 6, 62)


GEMMA2 = Architecture("gemma2", _LAYOUT, _gemma2)
GEMMA3 = Architecture("gemma3_text", replace(_LAYOUT, names=NAMES | HEAD_NORMS), _gemma3)
