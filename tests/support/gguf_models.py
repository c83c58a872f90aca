"""GGUF files made by the `gguf` package's own writer, quantiser and table of names."""

import copy
import json

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_models import SIZES, randomize, tiny_tokenizer

LEGACY_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
K_TYPES = ["Q4_K", "Q5_K", "Q6_K"]
# Where a block's float16 scales are, and the sizes that give values of about 0.05.
_K_SCALES = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3}, "Q6_K": {208: 4e-5}}
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def tiny_model(model_type="llama", **settings):
    """Legacy blocks divide its widths. K-quants need `hidden_size` and `intermediate_size` in multiples of 256."""
    sizes = {**SIZES, "hidden_size": 96, "intermediate_size": 160, **settings}
    return randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)))


def quantize(values, type_name, seed=0):
    """`gguf` cannot make K-quants, so these are random valid blocks of the same shape."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in _K_SCALES:
        return gguf.quantize(values, kind)
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    for start, size in _K_SCALES[type_name].items():
        scales = random.uniform(0.8 * size, 1.2 * size, (len(blocks), 1))
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_file(path, architecture, keys, tensors, **writer_options):
    """`tensors` holds (data, type name) by name. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, type_name) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def save_gguf(path, model, types="Q8_0", *, tokenizer=None, keys=None, edit=None, **writer_options):
    """Writes a Transformers model, and returns a copy of it with the weights that `gguf` reads back.

    `types` is a type's name for the matrices, or several to take in turn. `edit` changes the tensors afterwards.
    """
    config, expected = model.config, copy.deepcopy(model).float()
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    types = [types] if isinstance(types, str) else types
    tensors, matrix_count = {}, 0
    for name, values in _converted_parameters(expected):
        stored_name, type_name = names.get_name(name, try_suffixes=(".weight", ".bias")), "F32"
        if values.ndim > 1:
            type_name, matrix_count = types[matrix_count % len(types)], matrix_count + 1
        data = quantize(values.contiguous().numpy(), type_name, seed=matrix_count).copy()
        values.copy_(torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]).copy()))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            pairs = (config.head_dim or config.hidden_size // config.num_attention_heads) // 2
            data = data.reshape(-1, 2, pairs, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            data = data + 1
        tensors[stored_name] = (data, type_name)
    if edit:
        edit(tensors)
    all_keys = {**_config_keys(config, architecture), **tokenizer_keys(tokenizer or tiny_tokenizer()), **(keys or {})}
    write_file(path, architecture, all_keys, tensors, **writer_options)
    return expected


def tokenizer_keys(tokenizer, pre="gpt-2"):
    """For a byte-level tokenizer of Transformers."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = {
        token_id: gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    keys = gguf.Keys.Tokenizer
    return {
        keys.MODEL: "gpt2",
        keys.PRE: pre,
        keys.LIST: tokens,
        keys.TOKEN_TYPE: [int(added.get(index, gguf.TokenType.NORMAL)) for index in range(len(tokens))],
        keys.MERGES: [" ".join(merge) for merge in merges],
        keys.BOS_ID: tokenizer.bos_token_id,
        keys.EOS_ID: tokenizer.eos_token_id,
        keys.CHAT_TEMPLATE: tokenizer.chat_template,
    }


def wordpiece_keys(tokenizer):
    tokens, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.all_special_tokens
    keys = gguf.Keys.Tokenizer
    return {
        keys.MODEL: "bert",
        keys.LIST: [token if token in special else f"▁{token}".removeprefix("▁##") for token in tokens],
        keys.TOKEN_TYPE: [int(gguf.TokenType["CONTROL" if token in special else "NORMAL"]) for token in tokens],
        keys.BOS_ID: tokenizer.cls_token_id,
        keys.SEP_ID: tokenizer.sep_token_id,
        keys.UNK_ID: tokenizer.unk_token_id,
    }


def _converted_parameters(model):
    """Views of the parameters, in the layout and under the names that llama.cpp's converter gives to its table."""
    for name, parameter in model.named_parameters():
        values = parameter.data
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), values.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", values
        else:
            yield name, values.T if ".c_" in name and values.ndim > 1 else values


def _config_keys(config, architecture):
    def value(name):
        return getattr(config, name, None)

    rope = value("rope_parameters") or {}
    theta = rope.get("full_attention", rope).get("rope_theta")
    keys = {
        gguf.Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        gguf.Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        gguf.Keys.LLM.FEED_FORWARD_LENGTH: value("intermediate_size"),
        gguf.Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        gguf.Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        gguf.Keys.Attention.HEAD_COUNT_KV: value("num_key_value_heads"),
        gguf.Keys.Attention.KEY_LENGTH: value("head_dim"),
        gguf.Keys.Attention.LAYERNORM_RMS_EPS: value("rms_norm_eps"),
        gguf.Keys.Attention.LAYERNORM_EPS: value("layer_norm_epsilon"),
        gguf.Keys.Rope.FREQ_BASE: theta and float(theta),
        gguf.Keys.Rope.FREQ_BASE_SWA: rope.get("sliding_attention", {}).get("rope_theta"),
        gguf.Keys.Attention.SLIDING_WINDOW: None if architecture == "llama" else value("sliding_window"),
        gguf.Keys.LLM.ATTN_LOGIT_SOFTCAPPING: value("attn_logit_softcapping"),
        gguf.Keys.LLM.FINAL_LOGIT_SOFTCAPPING: value("final_logit_softcapping"),
        gguf.Keys.LLM.EXPERT_COUNT: value("num_local_experts") or value("num_experts"),
        gguf.Keys.LLM.EXPERT_USED_COUNT: value("num_experts_per_tok"),
        gguf.Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: value("moe_intermediate_size"),
    }
    return {key.format(arch=architecture): value for key, value in keys.items()}
