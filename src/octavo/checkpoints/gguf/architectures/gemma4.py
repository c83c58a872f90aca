"""The text model of Gemma 4, in all its sizes."""

from __future__ import annotations

from octavo.checkpoints.gguf.architectures import gemma
from octavo.checkpoints.gguf.architectures.common import (
    HEAD_NORMS,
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

_NAMES = {
    **gemma.NAMES,
    **HEAD_NORMS,
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **feed_forward("experts.{}", "_exps"),
    **in_layers(
        {
            "layer_scalar": "layer_output_scale.weight",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        }
    ),
}
_OTHER_NAMES = {"blk.{}.ffn_gate_inp.per_expert_scale": "blk.{}.ffn_down_exps.scale"}


def _read_attention(config: Config, keys: Keys, tensors: TensorTable) -> None:
    """A plain key describes the full layers, and a plain name in the config the windowed ones."""
    count, full_size = config["num_hidden_layers"], config["head_dim"]
    has_window = read_window_pattern(keys, count, None)
    # Transformers would change it.
    if has_window[-1]:
        raise keys.refusal("attention.sliding_window_pattern", "only a last layer that has no window")
    read_two_ropes(config, keys, tensors)
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.require(key, full_size)
    heads = keys.per_layer("attention.head_count_kv", count)
    by_kind = dict(zip(has_window, heads, strict=True))
    if heads != [by_kind[windowed] for windowed in has_window]:
        raise keys.refusal("attention.head_count_kv", "one count for the windowed layers and one for the others")
    full_layer = {"head_dim": full_size, "num_key_value_heads": by_kind[False]}
    config |= {
        "layer_types": layer_types(has_window),
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": keys.size("attention.key_length_swa"),
        "num_key_value_heads": by_kind.get(True, by_kind[False]),
        "per_layer_config": {str(layer): dict(full_layer) for layer in range(count) if not has_window[layer]},
        "attention_k_eq_v": f"blk.{has_window.index(False)}.attn_v.weight" not in tensors.locations,
        "attention_bias": tensors.has("attn_q.bias"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
    }


def _read_mlps(config: Config, keys: Keys, tensors: TensorTable) -> None:
    count = config["num_hidden_layers"]
    widths, first_shared = keys.per_layer("feed_forward_length", count), count - config["num_kv_shared_layers"]
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != [widths[0] * (1 if layer < first_shared else 2) for layer in range(count)]:
        raise keys.refusal("feed_forward_length", "one width, or twice that in the layers that share a cache")
    config |= {"use_double_wide_mlp": is_doubled, "enable_moe_block": tensors.has("ffn_gate_inp.weight")}
    if config["enable_moe_block"]:
        config |= read_experts(keys, tensors)
        config["top_k_experts"] = config.pop("num_experts_per_tok")


def _gemma4(config: Config, keys: Keys, tensors: TensorTable) -> None:
    gemma.read_scales(config, keys, 1.0)
    _read_attention(config, keys, tensors)
    _read_mlps(config, keys, tensors)
    config["pad_token_id"] = keys.metadata.get("tokenizer.ggml.padding_token_id", int, 0)
    config["hidden_size_per_layer_input"] = keys.get("embedding_length_per_layer_input", int, 0)
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = tensors.shape("per_layer_token_embd.weight")[0]


GEMMA4 = Architecture("gemma4_text", Layout(_NAMES, other_names=_OTHER_NAMES), _gemma4)
