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
    return blocks.reshape(len(values), -1)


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
    architecture = config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    types = [types] if isinstance(types, str) else types
    tensors, matrix_count = {}, 0
    for name, parameter in expected.named_parameters():
        stored_name, type_name = names.get_name(name, try_suffixes=(".weight", ".bias")), "F32"
        if parameter.ndim > 1:
            type_name, matrix_count = types[matrix_count % len(types)], matrix_count + 1
        data = quantize(parameter.detach().numpy(), type_name, seed=matrix_count).copy()
        parameter.data = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]).copy())
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        tensors[stored_name] = (data, type_name)
    if edit:
        edit(tensors)
    all_keys = {**_config_keys(config), **tokenizer_keys(tokenizer or tiny_tokenizer()), **(keys or {})}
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


def _config_keys(config):
    keys = {
        gguf.Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        gguf.Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        gguf.Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        gguf.Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        gguf.Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        gguf.Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        gguf.Keys.Attention.KEY_LENGTH: getattr(config, "head_dim", None),
        gguf.Keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        gguf.Keys.Rope.FREQ_BASE: float(config.rope_parameters["rope_theta"]),
    }
    return {key.format(arch=config.model_type): value for key, value in keys.items()}
