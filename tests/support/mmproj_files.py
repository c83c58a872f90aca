"""A vision model as llama.cpp's converter writes it. `benchmarks.mmproj_conversions` compares the two."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from octavo import LLM
from tests.support.gguf_models import save_gguf, write_file
from tests.support.image_prompts import (
    all_token_ids,
    greedy,
    image_prompt,
    largest_error,
    load_reference,
    reference_logprobs,
    two_images,
)

_PROJECTORS = {"qwen3": "qwen3vl_merger", "gemma3": "gemma3", "gemma4_unified": "gemma4uv", "gemma4": "gemma4v"}
# The first that matches replaces a name up to its end.
_RENAMES = {
    r"\.(?:blocks|layers)\.(\d+)\.": r"v.blk.\1.",
    r"deepstack_merger_list\.(\d+)\.(?:linear_)?": r"v.deepstack.\1.",
    r"(patch_embed\.proj|patch_embedding|input_proj|patch_dense)\.": "v.patch_embd.",
    r"(pos_embed\.weight|position_embedding\.weight|position_embedding_table|pos_embedding)": "v.position_embd.weight",
    r"(merger\.norm|post_layernorm)": "v.post_ln",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
    r"mm_soft_emb_norm": "mm.soft_emb_norm",
    r"(mm_input_projection_weight|embedding_projection\.weight)": "mm.input_projection.weight",
    r"patch_ln": "v.patch_norm.",
    r"pos_norm": "v.patch_norm.3",
    r"std_": "v.std_",
}
_BLOCK_RENAMES = {
    r"\.linear\.": ".",
    r"(self_)?attn\.(o_proj|out_proj|proj)": "attn_out",
    r"(?:self_)?attn\.(qkv|[qk]_norm|[qkv](?=_proj))(?:_proj)?": r"attn_\1",
    r"(layer_norm1|norm1|input_layernorm)": "ln1",
    r"(layer_norm2|norm2|pre_feedforward_layernorm)": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}
# What the file cannot say, and the tiny models have otherwise than the published ones.
_SETTINGS = {"qwen": {"min_pixels": 4096}, "gemma4": {"max_soft_tokens": 70}, "": {}}


def error_against(original, path, kind):
    images = two_images()
    settings = next(own for start, own in _SETTINGS.items() if kind.startswith(start))
    with LLM(path, mm_processor_kwargs=settings, kv_cache_dtype="float32", num_threads=1) as llm:
        (result,) = llm.generate(image_prompt(kind, images), greedy(), use_tqdm=False)
    return largest_error(result, reference_logprobs(original, all_token_ids(result), images))


def save_text_gguf(folder, path, **keys):
    whole, text = load_reference(folder), torch.nn.Module()
    text.model, text.lm_head, text.config = whole.model.language_model, whole.lm_head, whole.config.text_config
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if text.config.pad_token_id is not None:
        keys["tokenizer.ggml.padding_token_id"] = text.config.pad_token_id
    if text.config.model_type == "gemma3_text":
        # The published models' is 6, which the converter leaves out.
        keys["gemma3.attention.sliding_window_pattern"] = 2
    save_gguf(path, text, "F32", tokenizer=tokenizer, keys=keys)
    return str(path)


def save_mmproj(folder, path, edit=None, **keys):
    config = json.loads(Path(folder, "config.json").read_text())
    vision, tensors = config["vision_config"], {}
    for name, values in load_file(Path(folder, "model.safetensors")).items():
        if re.search("visual|vision|multi_modal", name):
            tensors |= _convert(name, values, vision)
    if edit:
        edit(tensors)
    stored = {name: (values.contiguous().numpy(), "F32") for name, values in tensors.items()}
    return write_file(path, "clip", _keys(folder, config) | keys, stored)


def _convert(name, values, vision):
    pattern = next(pattern for pattern in _RENAMES if re.search(pattern, name))
    stored = re.sub(f".*?{pattern}", _RENAMES[pattern], name, count=1)
    for pattern, replacement in _BLOCK_RENAMES.items() if stored.startswith("v.blk.") else ():
        stored = re.sub(pattern, replacement, stored)
    if "deepstack" in name:
        stored = re.sub(r"\d+", lambda number: str(vision["deepstack_visual_indexes"][int(number[0])]), stored, count=1)
    if values.ndim == 5:
        return {stored: values[:, :, 0], f"{stored}.1": values[:, :, 1]}
    if name.endswith(("input_proj.weight", "patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias")):
        values = values.unflatten(-1, (-1, 3)).mT.flatten(-2)
    if name.endswith("input_proj.weight"):
        values = values.unflatten(1, (3, vision["patch_size"], -1))
    if name.endswith("pos_embedding"):
        values = values.transpose(0, 1)
    return {stored: torch.atleast_1d(values + 1 if "soft_emb_norm" in name else values)}


def _keys(folder, config):
    vision, model_type = config["vision_config"], config["model_type"]
    is_gemma4 = model_type.startswith("gemma4")
    processor = json.loads(Path(folder, f"{'' if is_gemma4 else 'pre'}processor_config.json").read_text())
    processor = processor.get("image_processor", processor)
    keys = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": vision.get("image_size", 224),
        "patch_size": vision["patch_size"],
        "embedding_length": vision.get("hidden_size", vision.get("mm_embed_dim")),
        "feed_forward_length": vision.get("intermediate_size", 0),
        "block_count": vision.get("depth", vision.get("num_hidden_layers", 0)),
        "attention.head_count": vision.get("num_heads", vision.get("num_attention_heads", 0)),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": processor["image_mean"],
        "image_std": processor["image_std"],
    }
    if model_type.startswith("qwen"):
        keys["image_size"] = int(vision["num_position_embeddings"] ** 0.5) * vision["patch_size"]
        keys["spatial_merge_size"] = vision["spatial_merge_size"]
        keys["is_deepstack_layers"] = [i in vision.get("deepstack_visual_indexes", []) for i in range(vision["depth"])]
    projector = next(kind for start, kind in _PROJECTORS.items() if model_type.startswith(start))
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    return keys | {"clip.vision.projector_type" if is_gemma4 else "clip.projector_type": projector}
