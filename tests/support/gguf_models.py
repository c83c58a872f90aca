"""GGUF files made by the `gguf` package's own writer, quantiser and table of names."""

import copy
import json

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.gguf_conversion import architecture_of, arrange_tensors, change_values, config_keys, extra_tensors
from tests.support.tiny_models import SIZES, randomize, tiny_tokenizer

LEGACY_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
K_TYPES = ["Q4_K", "Q5_K", "Q6_K"]
# Where a block's float16 scales are, and the sizes that give values of about 0.05.
_K_SCALES = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3}, "Q6_K": {208: 4e-5}}
_ALWAYS_FLOATS = ("conv1d", "shortconv.conv", "gate_inp_shexp", "token_types")


def tiny_model(model_type="llama", **settings):
    """Legacy blocks divide its widths. K-quants need `hidden_size` and `intermediate_size` in multiples of 256."""
    sizes = {**SIZES, "hidden_size": 96, "intermediate_size": 160, **settings}
    return randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(sizes))))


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
    weights = _weights(expected)
    sizes = [weight.numel() for weight in weights.values()]
    values = torch.cat([weight.detach().flatten() for weight in weights.values()])
    every_place = torch.arange(len(values), dtype=torch.int32)
    ranges = zip(weights.items(), every_place.split(sizes), strict=True)
    places = arrange_tensors(config, {name: own.view(weight.shape) for (name, weight), own in ranges})
    types = [types] if isinstance(types, str) else types
    tensors, matrix_count = {name: (extra.numpy(), "F32") for name, extra in extra_tensors(config).items()}, 0
    for name, own in places.items():
        if not _is_matrix(name, own.shape):
            tensors[name] = (change_values(config, name, values[own]).numpy(), "F32")
            continue
        type_name, matrix_count = types[matrix_count % len(types)], matrix_count + 1
        # Most matrices are views, and need no slow gathering.
        is_view = own._base is every_place
        table, index = (
            (values.as_strided(own.shape, own.stride(), own.storage_offset()), ...) if is_view else (values, own)
        )
        data = quantize(table[index].contiguous().numpy(), type_name, seed=matrix_count).copy()
        table[index] = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]).copy())
        tensors[name] = (data, type_name)
    for weight, own in zip(weights.values(), values.split(sizes), strict=True):
        weight.data.copy_(own.view(weight.shape))
    if edit:
        edit(tensors)
    architecture = architecture_of(config)
    all_keys = {**config_keys(config), **tokenizer_keys(tokenizer or tiny_tokenizer()), **(keys or {})}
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


def _weights(model):
    """The parameters, and the buffers that a checkpoint holds. A tied pair comes once."""
    weights, saved = dict(model.named_parameters()), model.state_dict()
    return weights | {name: buffer for name, buffer in model.named_buffers() if name in saved}


def _is_matrix(name, shape):
    return len(shape) > 1 and name.endswith(".weight") and not any(part in name for part in _ALWAYS_FLOATS)
