"""Tiny seeded vision-language checkpoints, with the layout and the awkward sizes of the real ones."""

import base64
import copy
import io
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny_models import FAMILY_SETTINGS, FULL, GEMMA4_EXPERTS, SIZES, SLIDING, randomize, tiny_tokenizer

KINDS = ("qwen2_vl", "qwen2_5_vl", "idefics3")
# These also run as text models. `gemma4` is a small model, and `gemma4_moe` has what the large ones have.
OPTIONAL_KINDS = (
    *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "gemma4", "gemma4_moe", "gemma4_unified"),
)

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_GEMMA3_TOKENS = ["<start_of_image>", "<end_of_image>", "<image_soft_token>", "<pad>"]
_GEMMA4_TOKENS = ["<|image>", "<image|>", "<|image|>", "<pad>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}PLACEHOLDER{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def image_placeholder(kind):
    """What stands for an image in a prompt's text."""
    if kind.startswith("gemma"):
        return "<start_of_image>" if kind == "gemma3" else "<|image|>"
    return "<|vision_start|><|image_pad|><|vision_end|>" if kind.startswith("qwen") else "<image>"


def image_question(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def save_tiny_vision_model(folder, kind, *, dtype=torch.float32, seed=0, **settings):
    """Returns the folder as a string. `kind` is one of `KINDS` or `OPTIONAL_KINDS`, or "smolvlm"."""
    tokens, describe = next(family for start, family in _FAMILIES.items() if kind.startswith(start))
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    if kind == "gemma3":
        tokenizer.add_tokens(["\n" * count for count in range(2, 6)])
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", image_placeholder(kind))
    text = {**SIZES, "vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    values, files = describe(kind, text, tokenizer.convert_tokens_to_ids)
    for key, value in settings.items():
        values[key] = values[key] | value if isinstance(value, dict) else value
    config = AutoConfig.for_model(kind.replace("gemma4_moe", "gemma4"), **copy.deepcopy(values))
    model = randomize(AutoModelForImageTextToText.from_config(config), seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if kind.startswith("gemma4") and name.endswith("q_norm.weight"):
                # Its scores are not scaled. With sharper ones, Transformers' float32 is 1e-3 from its own float64.
                parameter *= 0.4
            if parameter.ndim > 3:
                # A convolution sums over all but its first dimension.
                parameter *= (parameter.shape[-1] / parameter[0].numel()) ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
                buffer.copy_((1 + torch.rand(buffer.shape, generator=generator)) * (-1 if "min" in name else 1))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)


def _qwen(kind, text, token_id):
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    # Heads of 80.
    if kind == "qwen2_vl":
        vision = {"depth": 2, "embed_dim": 160, "mlp_ratio": 2, "hidden_size": text["hidden_size"]}
    else:
        vision = {"depth": 3, "hidden_size": 160, "intermediate_size": 214, "out_hidden_size": text["hidden_size"]}
        vision |= {"fullatt_block_indexes": [1]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    values = {"text_config": text, "vision_config": {**vision, "num_heads": 2}}
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2VLProcessor" if kind == "qwen2_vl" else "Qwen2_5_VLProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    return values | dict(zip(names, token_id(_QWEN_TOKENS), strict=True)), {"preprocessor_config.json": preprocessor}


def _idefics(kind, text, token_id):
    vision = {"hidden_size": 40, "intermediate_size": 107, "num_hidden_layers": 2, "num_attention_heads": 2}
    values = {
        "text_config": {**text, "model_type": "llama"},
        "vision_config": {**vision, "image_size": 48, "patch_size": 8},
        "scale_factor": 2,
        "image_token_id": token_id("<image>"),
        "pad_token_id": None,
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "do_image_splitting": True,
        "size": {"longest_edge": 144},
        "max_image_size": {"longest_edge": 48},
        "resample": 1,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": 9}
    return values, {"preprocessor_config.json": preprocessor, "processor_config.json": processor}


def _qwen3(kind, text, token_id):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 1], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 107, "num_heads": 2, "num_position_embeddings": 25}
    if kind.startswith("qwen3_5"):
        text |= FAMILY_SETTINGS[f"{kind}_text"]
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
    else:
        text |= {"head_dim": 16, "num_hidden_layers": 4}
        vision |= {"deepstack_visual_indexes": [0, 1]}
    if kind == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 41}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    values = {"text_config": text | {"rope_parameters": rope}, "vision_config": vision | {"out_hidden_size": 72}}
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": 16777216},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    return values | dict(zip(names, token_id(_QWEN_TOKENS), strict=True)), {"preprocessor_config.json": preprocessor}


def _gemma3(kind, text, token_id):
    """An image is longer than the window."""
    text |= {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20, "layer_types": [SLIDING, FULL] * 2}
    vision = {"hidden_size": 40, "intermediate_size": 107, "num_hidden_layers": 2, "num_attention_heads": 2}
    values = {
        "text_config": text | {"num_hidden_layers": 4},
        "vision_config": vision | {"image_size": 120, "patch_size": 5, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        **dict(
            zip(("boi_token_index", "eoi_token_index", "image_token_index"), token_id(_GEMMA3_TOKENS), strict=False)
        ),
    }
    preprocessor = {
        "image_processor_type": "Gemma3ImageProcessor",
        "processor_class": "Gemma3Processor",
        "do_pan_and_scan": None,
        "image_seq_length": 36,
        "size": {"height": 120, "width": 120},
        "resample": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 36}
    return values, {"preprocessor_config.json": preprocessor, "processor_config.json": processor}


def _gemma4(kind, text, token_id):
    vision = {"hidden_size": 40, "intermediate_size": 107, "num_hidden_layers": 2, "head_dim": 24}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 400}
    text |= {"pad_token_id": token_id("<pad>")}
    if kind == "gemma4":
        text |= FAMILY_SETTINGS["gemma4_text"] | {"vocab_size_per_layer_input": text["vocab_size"]}
        vision |= {"use_clipped_linears": True}
    elif kind == "gemma4_moe":
        text |= GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"}
        vision |= {"standardize": True}
    else:
        text |= FAMILY_SETTINGS["gemma4_unified_text"]
        vision = {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 140}
    values = {"text_config": text, "vision_config": vision | {"patch_size": 4}}
    values |= dict(zip(("boi_token_id", "eoi_token_id", "image_token_id"), token_id(_GEMMA4_TOKENS), strict=False))
    preprocessor = {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": False,
        "image_mean": [0.0, 0.0, 0.0],
        "image_std": [1.0, 1.0, 1.0],
        "max_soft_tokens": 70,
        "patch_size": 4,
        "pooling_kernel_size": 3,
        "resample": 3,
    }
    return values, {"processor_config.json": {"processor_class": "Gemma4Processor", "image_processor": preprocessor}}


_FAMILIES = {
    "qwen2": (_QWEN_TOKENS, _qwen),
    "qwen3": (_QWEN_TOKENS, _qwen3),
    "gemma3": (_GEMMA3_TOKENS, _gemma3),
    "gemma4": (_GEMMA4_TOKENS, _gemma4),
    "": (_IDEFICS_TOKENS, _idefics),
}
