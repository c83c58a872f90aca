"""Turns a GGUF file's metadata into what config.json and generation_config.json would hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from octavo.checkpoints.gguf.architectures import Architecture
from octavo.checkpoints.gguf.files import GgufFiles
from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.checkpoints.gguf.refusals import refuse_other_settings

# Scalings that arrive already worked out -> their keys in the config.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_EMBEDDING = "token_embd.weight"

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL_KEYS = {
    "num_key_value_heads": ("attention.head_count_kv", int),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
    "rope_theta": ("rope.freq_base", float),
}
_ROPE_SCALING_KEYS = {
    "rope_type": ("type", str),
    "factor": ("factor", float),
    "original_max_position_embeddings": ("original_context_length", int),
    "attention_factor": ("yarn_attn_factor", float),
    "beta_fast": ("yarn_beta_fast", float),
    "beta_slow": ("yarn_beta_slow", float),
    "truncate": ("yarn_truncate", bool),
}
_LONGROPE_KEYS = {
    "original_max_position_embeddings": ("original_context_length", int),
    "attention_factor": ("attn_factor", float),
}
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def read_config(metadata: Metadata, architecture: Architecture, files: GgufFiles) -> dict[str, Any]:
    prefix = metadata.get("general.architecture", str)
    sizes = {name: _size(metadata, f"{prefix}.{key}") for name, key in _SIZES.items()}
    if sizes["num_hidden_layers"] > len(files.tensors):
        raise damaged(metadata.file, f"it has {len(files.tensors)} tensors for {sizes['num_hidden_layers']} layers")
    if _EMBEDDING not in files.tensors:
        raise files.fault(_EMBEDDING, "is missing")
    head_size = _size(metadata, f"{prefix}.attention.key_length", sizes["hidden_size"] // sizes["num_attention_heads"])
    config = {
        "model_type": architecture.model_type,
        "vocab_size": files.tensors[_EMBEDDING].shape[0],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "head_dim": head_size,
        # For a file that does not say. Transformers' defaults differ by family.
        "num_key_value_heads": sizes["num_attention_heads"],
        "rope_theta": 10_000.0,
        **sizes,
        **_translate(metadata, prefix, {**_OPTIONAL_KEYS, **architecture.keys}),
        **{name: tensor in files.tensors for name, tensor in architecture.tensor_flags.items()},
    }
    if architecture.rotates_part_of_a_head:
        config["partial_rotary_factor"] = _size(metadata, f"{prefix}.rope.dimension_count", head_size) / head_size
    if scaling := _rope_scaling(metadata, prefix, files, head_size):
        config["rope_scaling"] = scaling
    config |= architecture.implied(config, metadata)
    refuse_other_settings(metadata, architecture, config)
    return config


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    return _translate(metadata, "general.sampling", _SAMPLING_KEYS)


def _rope_scaling(metadata: Metadata, prefix: str, files: GgufFiles, head_size: int) -> dict[str, Any]:
    scaling = _translate(metadata, f"{prefix}.rope.scaling", _ROPE_SCALING_KEYS)
    # Old files have only this key.
    factor = scaling.get("factor") or metadata.find(f"{prefix}.rope.scale_linear", float)
    kind = scaling.get("rope_type", "linear")
    is_unscaled = kind == "none" or (kind in ("linear", "yarn") and not factor)
    scaling = {} if is_unscaled else {**scaling, "rope_type": kind, "factor": factor}
    for name, key in ROPE_TENSORS.items():
        if name in files.tensors:
            shape = files.tensors[name].shape
            if len(shape) > 1 or shape[0] > head_size // 2:
                raise files.fault(name, f"has the shape {list(shape)}, but the config implies [{head_size // 2}]")
            scaling[key] = files.read(name).dequantize()[0].tolist()
    if "long_factor" in scaling:
        scaling |= {"rope_type": "longrope", **_translate(metadata, f"{prefix}.rope.scaling", _LONGROPE_KEYS)}
    return scaling


def _size(metadata: Metadata, key: str, default: int | None = None) -> int:
    size = metadata.get(key, int, default)
    if size < 1:
        raise damaged(metadata.file, f"{key} is {size}")
    return size


def _translate(metadata: Metadata, prefix: str, keys: Mapping[str, tuple[str, type]]) -> dict[str, Any]:
    values: dict[str, Any] = {name: metadata.find(f"{prefix}.{key}", kind) for name, (key, kind) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}
