"""Turns a GGUF file's metadata into what config.json and generation_config.json would hold."""

from __future__ import annotations

from typing import Any

from octavo.checkpoints.gguf.architectures.common import Architecture
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.checkpoints.gguf.keys import Keys
from octavo.checkpoints.gguf.layout import Config
from octavo.checkpoints.gguf.refusals import refuse_other_settings
from octavo.checkpoints.gguf.tensor_table import TensorTable
from octavo.errors import CheckpointError

# Scalings that arrive already worked out -> their keys in the config.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}

_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL_KEYS = {
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
    "rope_theta": ("rope.freq_base", float),
}
_ROPE_SCALING_KEYS = {
    "rope_type": ("rope.scaling.type", str),
    "factor": ("rope.scaling.factor", float),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "attention_factor": ("rope.scaling.yarn_attn_factor", float),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}
_LONGROPE_KEYS = {
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "attention_factor": ("rope.scaling.attn_factor", float),
}
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def read_layers(keys: Keys, architecture: Architecture, files: GgufFiles) -> tuple[range, range]:
    """The model's layers, and those after them that only draft tokens."""
    count = keys.size("block_count")
    if count > len(files.tensors):
        _require_main_layers(keys, files)
        raise damaged(keys.metadata.file, f"it has {len(files.tensors)} tensors for {count} layers")
    drafts = keys.get("nextn_predict_layers", int, 0) if architecture.has_draft_layers else 0
    if not 0 <= drafts < count:
        raise keys.damaged("nextn_predict_layers", f"is {drafts}, of {count} layers")
    _require_main_layers(keys, files)
    return range(count - drafts), range(count - drafts, count)


def read_config(keys: Keys, architecture: Architecture, tensors: TensorTable, layer_count: int) -> Config:
    sizes = {name: keys.size(key) for name, key in _SIZES.items()}
    # A model that has only experts may state no other width.
    if keys.peek("feed_forward_length") or not keys.peek("expert_count"):
        sizes["intermediate_size"] = keys.size("feed_forward_length")
    head_size = keys.size("attention.key_length", sizes["hidden_size"] // sizes["num_attention_heads"])
    config = {
        "model_type": architecture.model_type,
        "vocab_size": tensors.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in tensors.locations,
        "num_hidden_layers": layer_count,
        "head_dim": head_size,
        # For a file that does not say. Transformers' defaults differ by family.
        "num_key_value_heads": keys.size("attention.head_count_kv", sizes["num_attention_heads"]),
        "rope_theta": 10_000.0,
        **sizes,
        **keys.translate(_OPTIONAL_KEYS),
    }
    if scaling := _rope_scaling(keys, tensors.files, head_size):
        config["rope_scaling"] = scaling
    architecture.complete(config, keys, tensors)
    refuse_other_settings(keys, config)
    return config


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: metadata.find(f"general.sampling.{key}", kind) for name, (key, kind) in _SAMPLING_KEYS.items()
    }
    values["suppress_tokens"] = metadata.get_list("tokenizer.ggml.suppress_tokens", int, []) or None
    return {name: value for name, value in values.items() if value is not None}


def _require_main_layers(keys: Keys, files: GgufFiles) -> None:
    if keys.peek("nextn_predict_layers") and not any(name.startswith("blk.0.") for name in files.tensors):
        raise CheckpointError(
            f"{files.label} holds only the layers that draft tokens (MTP), and not a model. Give the model's own file."
        )


def _rope_scaling(keys: Keys, files: GgufFiles, head_size: int) -> dict[str, Any]:
    scaling = keys.translate(_ROPE_SCALING_KEYS)
    # Old files have only this key.
    factor = scaling.get("factor") or keys.find("rope.scale_linear", float)
    kind = scaling.get("rope_type") or "linear"
    is_unscaled = kind in ("none", "default") or (kind in ("linear", "yarn") and not factor)
    scaling = {} if is_unscaled else {**scaling, "rope_type": kind, "factor": factor}
    for name, key in ROPE_TENSORS.items():
        if name in files.tensors:
            shape = files.tensors[name].shape
            if len(shape) > 1 or shape[0] > head_size // 2:
                raise files.fault(name, f"has the shape {list(shape)}, but the config implies [{head_size // 2}]")
            scaling[key] = files.read(name).dequantize()[0].tolist()
    if "long_factor" in scaling:
        scaling |= {"rope_type": "longrope", **keys.translate(_LONGROPE_KEYS)}
    return scaling
