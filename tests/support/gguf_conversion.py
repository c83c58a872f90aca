"""The tensors and keys that llama.cpp's converter makes of a model, as `benchmarks.gguf_conversions` checks."""

import re

import gguf
import torch

ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    "gemma3_text": "gemma3",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "modernbert": "modern-bert",
    "nomic_bert": "nomic-bert",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_vl_text": "qwen3vl",
}
_ROTATES_NEIGHBOURS = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
# What the converter renames by itself, and what the released `gguf` package does not know yet.
_LAYER_NAMES = {
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "router.weight": "ffn_gate_inp.weight",
    "sinks": "attn_sinks.weight",
    "g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}


def architecture_of(config):
    return ARCHITECTURES.get(config.model_type, config.model_type)


def arrange_tensors(config, tensors):
    """Renames, cuts, joins and reorders. No value changes, so the tensors may hold the places of the values."""
    architecture, arranged = architecture_of(config), {}
    known = "lfm2" if architecture == "lfm3" else architecture
    table = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(table, config.num_hidden_layers)
    for name, values in tensors.items():
        layer = "".join(re.findall(r"\.\d+\.", name)[:1])
        if parts := dict(_cut(config, name, values)):
            arranged |= {f"blk{layer}{part}": values for part, values in parts.items()}
            continue
        own = next((stored for ending, stored in _LAYER_NAMES.items() if name.endswith(f".{ending}")), None)
        stored = f"blk{layer}{own}" if own else _package_name(names, architecture, name)
        if stored:
            arranged[stored] = _reorder(config, name, values)
    for fused, parts in _fusions(architecture).items():
        fuse(arranged, fused, parts, torch.cat)
    return arranged


def change_values(config, name, values):
    """By GGUF's name. Only tensors of floats change."""
    architecture = architecture_of(config)
    if name.endswith("norm.weight") and "ssm" not in name and architecture in ("gemma2", "gemma3", *_DELTA_NETS):
        return values + 1
    return -values.exp() if name.endswith("ssm_a") else values


def extra_tensors(config):
    if architecture_of(config) not in ("gemma4", "lfm3"):
        return {}
    pairs = _layers(config)[config.layer_types.index("full_attention")].head_dim // 2
    rotated = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
    return {"rope_freqs.weight": torch.tensor([1.0] * rotated + [1e30] * (pairs - rotated))}


def fuse(tensors, fused, parts, join):
    """In each layer that has all of the parts."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(each in tensors for each in names):
            tensors[name.replace(parts[0], fused)] = join([tensors.pop(each) for each in names])


def _fusions(architecture):
    return {
        "qwen35": {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]},
        "nomic-bert": {"attn_qkv": ["attn_q", "attn_k", "attn_v"]},
    }.get(architecture, {})


def _package_name(names, architecture, name):
    if name.startswith("pooler."):
        return None
    if architecture == "lfm3" and name == "model.embedding_norm.weight":
        return "output_norm.weight"
    if architecture == "nomic-bert":
        if found := re.fullmatch(r"layers(\.\d+\.)self_attn\.([qkv])_proj\.weight", name):
            return f"blk{found[1]}attn_{found[2]}.weight"
        published = {"layers": "encoder.layers", "self_attn.o_proj": "attn.out_proj", "up_proj": "fc11"}
        published |= {"gate_proj": "fc12", "down_proj": "fc2"}
        published |= {"post_attention_layernorm": "norm1", "post_mlp_layernorm": "norm2"}
        for new, old in published.items():
            name = name.replace(new, old)
    stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert stored, name
    return stored


def _cut(config, name, values):
    """The parts of a layer's fused tensor."""
    architecture = architecture_of(config)
    if found := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        kind = "bias" if found[2] else "weight"
        values = values.transpose(1, 2) if architecture == "gpt-oss" and kind == "weight" else values
        if found[1] == "down" or architecture == "gemma4":
            yield f"ffn_{found[1]}_exps.{kind}", values
        else:
            halves = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, dim=1)
            yield from zip((f"ffn_gate_exps.{kind}", f"ffn_up_exps.{kind}"), halves, strict=True)
    elif name.endswith("in_proj_qkvz.weight"):
        heads, keys = config.linear_num_key_heads, config.linear_key_head_dim
        width = config.linear_num_value_heads // heads * config.linear_value_head_dim
        *qkv, z = (part.flatten(0, 1) for part in values.unflatten(0, (heads, -1)).split([keys, keys, width, width], 1))
        yield from {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}.items()


def _reorder(config, name, values):
    architecture = architecture_of(config)
    if ".c_" in name and values.ndim > 1:
        return values.T
    if architecture in _ROTATES_NEIGHBOURS and ("q_proj" in name or "k_proj" in name):
        pairs = (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) // 2
        return values.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
    values = values.squeeze(1) if values.ndim == 3 else values
    if architecture not in ("qwen35", "qwen35moe") or "linear_attn" not in name or "norm" in name:
        return values
    heads, axis = config.linear_num_key_heads, int("out_proj" in name)
    kept = 2 * heads * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    order = torch.arange(kept, values.shape[axis]).view(heads, config.linear_num_value_heads // heads, -1)
    return values.index_select(axis, torch.cat([torch.arange(kept), order.transpose(0, 1).flatten()]))


def _layers(config):
    """Each layer's own config."""
    has_own = config.model_type.startswith("gemma4")
    return [config.per_layer_config[layer] if has_own else config for layer in range(config.num_hidden_layers)]


def config_keys(config):
    """A key whose value is None is not written."""
    architecture, first = architecture_of(config), _layers(config)[0]

    def value(*names):
        return next((found for name in names if (found := getattr(first, name, None)) is not None), None)

    ropes = value("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    has_window = architecture not in ("llama", "qwen2moe")
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": value("intermediate_size"),
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": value("num_key_value_heads"),
        "attention.key_length": value("head_dim"),
        "attention.layer_norm_rms_epsilon": value("rms_norm_eps", "norm_eps"),
        "attention.layer_norm_epsilon": value("layer_norm_epsilon", "layer_norm_eps"),
        "attention.sliding_window": value("sliding_window") if has_window else None,
        "rope.freq_base": rope.get("rope_theta") and float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "attn_logit_softcapping": value("attn_logit_softcapping"),
        "final_logit_softcapping": value("final_logit_softcapping"),
        "expert_count": value("num_local_experts", "num_experts"),
        "expert_used_count": value("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": value("moe_intermediate_size"),
        "expert_shared_feed_forward_length": value("shared_expert_intermediate_size"),
    }
    if architecture in _OWN_KEYS:
        keys["attention.value_length"] = value("head_dim")
        keys |= _OWN_KEYS[architecture](config, rope)
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def _sections(config, rope):
    return {"rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0]}


def _delta_nets(config, rope):
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": 4,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        **({} if config.model_type == "qwen3_next" else _sections(config, rope)),
    }


def _window_pattern(config):
    return {"attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types]}


def _gemma4(config, rope):
    layers, first_shared = _layers(config), config.num_hidden_layers - config.num_kv_shared_layers
    heads, width = [layer.num_key_value_heads for layer in layers], config.intermediate_size
    widths = [width * (1 + (layer >= first_shared)) for layer in range(len(layers))]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, layers[-1].head_dim),
        **{f"{key}_swa": layers[0].head_dim for key in sizes},
        **_window_pattern(config),
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": widths if config.use_double_wide_mlp else width,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
    }


def _yarn(rope):
    names = {"type": "rope_type", "factor": "factor", "original_context_length": "original_max_position_embeddings"}
    names |= {f"yarn_{name}": name for name in ("beta_fast", "beta_slow", "truncate")}
    return {f"rope.scaling.{key}": rope.get(name) for key, name in names.items()}


def _llama(config, rope):
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {"vocab_size": config.vocab_size, "rope.dimension_count": head_size}


def _granite(config, rope):
    scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    scales |= {f"{name}_scale": f"{name}_multiplier" for name in ("embedding", "residual")}
    return _llama(config, rope) | {key: getattr(config, name) for key, name in scales.items()}


def _mistral3(config, rope):
    own = {"rope.scaling.yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "llama_4_scaling_beta"}
    return _llama(config, rope) | _yarn(rope) | {key: rope[name] for key, name in own.items()}


def _lfm(config, rope):
    keys = {
        "attention.head_count_kv": [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types],
        "shortconv.l_cache": config.conv_L_cache,
    }
    if config.model_type == "lfm3":
        return keys | _window_pattern(config) | {"rope.dimension_count": config.head_dim}
    if config.model_type == "lfm2_moe":
        keys |= {"leading_dense_block_count": config.num_dense_layers, "expert_gating_func": 2}
    return keys | {"vocab_size": config.vocab_size}


def _glm4_moe(config, rope):
    return {
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_shared_count": config.n_shared_experts,
        "expert_gating_func": 2,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "leading_dense_block_count": config.first_k_dense_replace,
    }


def _encoder(config, rope):
    return {"attention.causal": False}


def _modern_bert(config, rope):
    return {
        **_encoder(config, rope),
        "attention.sliding_window": config.local_attention,
        "rope.scaling.type": "none",
        "hidden_activation": config.hidden_activation,
        "vocab_size": config.vocab_size,
    }


_OWN_KEYS = {
    **dict.fromkeys(_DELTA_NETS, _delta_nets),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _sections),
    **dict.fromkeys(("granite", "granitemoe"), _granite),
    **dict.fromkeys(("lfm2", "lfm2moe", "lfm3"), _lfm),
    **dict.fromkeys(("bert", "nomic-bert"), _encoder),
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": lambda config, rope: _yarn(rope) | {"expert_feed_forward_length": config.intermediate_size},
    "mistral3": _mistral3,
    "modern-bert": _modern_bert,
    "smollm3": lambda config, rope: (
        _llama(config, rope) | {"attention.rope_pattern": list(map(bool, config.no_rope_layers))}
    ),
}
