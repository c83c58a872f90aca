"""For each GGUF architecture, what its tensors and its keys are called in Transformers."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.errors import CheckpointError

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def _in_layers(modules: Mapping[str, str], layers: str = "model.layers") -> dict[str, str]:
    return {f"{layers}.{{}}.{name}": f"blk.{{}}.{stored}" for name, stored in modules.items()}


# Transformers' name -> GGUF's. The first `{}` is a layer's number, and the second an expert's.
# Where GGUF's name has no second one, the tensor is a stack of all the layer's experts.
_SHARED = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    **_in_layers(
        {"input_layernorm": "attn_norm", "self_attn.o_proj": "attn_output", "post_attention_layernorm": "ffn_norm"}
    ),
}
_ATTENTION = _SHARED | _in_layers({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"})
_HEAD_NORMS = _in_layers({f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"})
_MLP_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_LLAMA = _ATTENTION | _in_layers({f"mlp.{part}_proj": f"ffn_{part}" for part in _MLP_PARTS})
_GEMMA = _LLAMA | _in_layers(
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
_PHI3 = _SHARED | _in_layers(
    {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
)
_QWEN3_EXPERTS = _in_layers(
    {"mlp.gate": "ffn_gate_inp", **{f"mlp.experts.{{}}.{part}_proj": f"ffn_{part}_exps" for part in _MLP_PARTS}}
)
_GPT2 = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
    **_in_layers(
        {
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        },
        "transformer.h",
    ),
}


def _mixtral_modules(ending: str) -> dict[str, str]:
    experts = {f"block_sparse_moe.experts.{{}}.{name}": f"ffn_{part}{ending}" for part, name in _MLP_PARTS.items()}
    return _ATTENTION | _in_layers({"block_sparse_moe.gate": "ffn_gate_inp", **experts})


@dataclass(frozen=True)
class Architecture:
    model_type: str
    modules: Mapping[str, str]
    # Config keys beyond those that all share -> the file's key after the architecture's name, and its type.
    keys: Mapping[str, tuple[str, type]] = field(default_factory=dict)
    # Config keys that are true if the file has a certain tensor.
    tensor_flags: Mapping[str, str] = field(default_factory=dict)
    # From the config so far, the values that no key holds and that llama.cpp takes for granted.
    implied: Callable[[dict[str, Any], Metadata], dict[str, Any]] = lambda config, metadata: {}
    # llama.cpp rotates neighbouring dimensions of these models, so their query and key rows are stored reordered.
    interleaves_rotary_pairs: bool = False
    rotates_part_of_a_head: bool = False
    # The starts of the names of tensors that are not the text model's.
    ignored: tuple[str, ...] = ()
    # What the converter has added to the weights of every norm.
    norm_offset: float = 0.0

    def locate(self, name: str) -> tuple[str, int | None]:
        """GGUF's name for a weight or a bias, and its index in that tensor if the tensor is a stack."""
        module, _, kind = name.rpartition(".")
        pattern, numbers = self.modules.get(_NUMBER.sub("{}", module)), _NUMBER.findall(module)
        if pattern is None:
            return name, None
        return f"{pattern.format(*numbers)}.{kind}", int(numbers[-1]) if len(numbers) > pattern.count("{}") else None

    def original_name(self, stored_name: str, expert: int | None = None) -> str | None:
        """The inverse of `locate`. None for a tensor that this architecture does not have."""
        pattern, _, kind = _NUMBER.sub("{}", stored_name).rpartition(".")
        numbers = _NUMBER.findall(stored_name)
        for module, stored in self.modules.items():
            if stored == pattern and len(numbers) == stored.count("{}"):
                return f"{module.format(*numbers, expert)}.{kind}"
        return None


def _gemma_values(config: dict[str, Any], metadata: Metadata, period: int, layers_of_27b: int) -> dict[str, Any]:
    count, key = config["num_hidden_layers"], f"{metadata.get('general.architecture', str)}.attention.sliding_window"
    pattern = metadata.values.get(f"{key}_pattern", period)
    if isinstance(pattern, int):
        pattern = [not pattern or layer % pattern < pattern - 1 for layer in range(count)]
    if not isinstance(pattern, list) or len(pattern) != count:
        raise damaged(metadata.file, f"{key}_pattern is neither a number nor a list of {count}")
    has_window = bool(config.get("sliding_window"))
    # No key holds this scale. Only the 27B models do not take it from their head size.
    width = config["hidden_size"] // config["num_attention_heads"] if count == layers_of_27b else config["head_dim"]
    return {
        "query_pre_attn_scalar": width,
        "sliding_window": config.get("sliding_window") or None,
        "layer_types": ["sliding_attention" if has_window and windowed else "full_attention" for windowed in pattern],
    }


def _gemma3_values(config: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    # Ollama's larger models state neither base.
    bases = {
        "rope_theta": metadata.get("gemma3.rope.freq_base", float, 1e6),
        "rope_local_base_freq": metadata.get("gemma3.rope.freq_base_swa", float, 10_000.0),
    }
    return bases | _gemma_values(config, metadata, 6, 62)


def _llama_values(config: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    is_first_mistral = "rope_scaling" not in config and _FIRST_MISTRAL.items() <= config.items()
    window = metadata.get("llama.attention.sliding_window", int, 4096 if is_first_mistral else 0)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _window_values(config: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    """A window of 0 is none."""
    return {"sliding_window": config.get("sliding_window") or None}


def _gpt2_values(config: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    names = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    }
    return {name: config[usual_name] for name, usual_name in names.items()}


# Converters leave out the window of Mistral 7B v0.1 and of its fine-tunes. Later releases have none, and another base.
_FIRST_MISTRAL = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rope_theta": 10_000,
}
_WINDOW = {"sliding_window": ("attention.sliding_window", int)}
_GEMMA_KEYS = {**_WINDOW, "final_logit_softcapping": ("final_logit_softcapping", float)}
_EXPERTS_USED = {"num_experts_per_tok": ("expert_used_count", int)}
_ATTENTION_BIAS = {"attention_bias": "blk.0.attn_q.bias"}

ARCHITECTURES = {
    # Mistral's files have this architecture too.
    "llama": Architecture(
        "llama",
        _LLAMA,
        tensor_flags={**_ATTENTION_BIAS, "mlp_bias": "blk.0.ffn_up.bias"},
        implied=_llama_values,
        interleaves_rotary_pairs=True,
    ),
    "qwen2": Architecture("qwen2", _LLAMA),
    "qwen3": Architecture("qwen3", _LLAMA | _HEAD_NORMS, tensor_flags=_ATTENTION_BIAS),
    "qwen3moe": Architecture(
        "qwen3_moe",
        _ATTENTION | _HEAD_NORMS | _QWEN3_EXPERTS,
        {
            "num_experts": ("expert_count", int),
            "moe_intermediate_size": ("expert_feed_forward_length", int),
            **_EXPERTS_USED,
        },
        _ATTENTION_BIAS,
        implied=lambda config, metadata: {"norm_topk_prob": metadata.get("qwen3moe.norm_top_k_prob", bool, True)},
    ),
    "gemma2": Architecture(
        "gemma2",
        _GEMMA,
        {**_GEMMA_KEYS, "attn_logit_softcapping": ("attn_logit_softcapping", float)},
        implied=lambda config, metadata: _gemma_values({"sliding_window": 4096, **config}, metadata, 2, 46),
        norm_offset=1.0,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        _GEMMA | _HEAD_NORMS,
        _GEMMA_KEYS,
        implied=_gemma3_values,
        # Ollama keeps the vision tower in the same file.
        ignored=("v.", "mm."),
        norm_offset=1.0,
    ),
    "phi3": Architecture(
        "phi3",
        _PHI3,
        {**_WINDOW, "original_max_position_embeddings": ("rope.scaling.original_context_length", int)},
        implied=_window_values,
        rotates_part_of_a_head=True,
    ),
    "gpt2": Architecture(
        "gpt2", _GPT2, {"layer_norm_epsilon": ("attention.layer_norm_epsilon", float)}, implied=_gpt2_values
    ),
}
_MIXTRAL = Architecture(
    "mixtral",
    _mixtral_modules("_exps"),
    {"num_local_experts": ("expert_count", int), **_EXPERTS_USED, **_WINDOW},
    implied=_window_values,
    interleaves_rotary_pairs=True,
)


def find_architecture(metadata: Metadata, tensor_names: Container[str]) -> Architecture:
    if metadata.find("general.type", str) in ("adapter", "imatrix", "mmproj"):
        kind = metadata.get("general.type", str)
        raise CheckpointError(f"{metadata.file} holds an {kind}, and not a model. Give the model's own file.")
    name = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.file} has the architecture {name!r}, which Octavo cannot run from GGUF. "
            f"It runs {', '.join(ARCHITECTURES)}. Give the model in the Hugging Face layout instead."
        )
    if name != "llama" or metadata.get("llama.expert_count", int, 0) < 2:
        return ARCHITECTURES[name]
    # Early files have a tensor for each expert.
    return replace(_MIXTRAL, modules=_mixtral_modules(".{}")) if "blk.0.ffn_up.0.weight" in tensor_names else _MIXTRAL
