"""Tiny seeded vision-language checkpoints, with the layout and the awkward sizes of the real ones."""

import base64
import io
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny_models import SIZES, randomize, tiny_tokenizer

KINDS = ("qwen2_vl", "qwen2_5_vl", "idefics3")

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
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
    return "<|vision_start|><|image_pad|><|vision_end|>" if kind.startswith("qwen") else "<image>"


def image_question(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def save_tiny_vision_model(folder, kind, *, dtype=torch.float32, seed=0, **settings):
    """Returns the folder as a string. `kind` is one of `KINDS`, or "smolvlm"."""
    tokenizer, is_qwen = tiny_tokenizer(), kind.startswith("qwen")
    tokenizer.add_special_tokens({"additional_special_tokens": _QWEN_TOKENS if is_qwen else _IDEFICS_TOKENS})
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", image_placeholder(kind))
    text = {**SIZES, "vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    values, files = (_qwen if is_qwen else _idefics)(kind, text, tokenizer.convert_tokens_to_ids)
    model = randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **values | settings)), seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 2:
                # A convolution sums over all but its first dimension.
                parameter *= (parameter.shape[-1] / parameter[0].numel()) ** 0.5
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
