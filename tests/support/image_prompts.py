"""Prompts with images, and Transformers' logprobs for what Octavo made of them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from octavo import SamplingParams
from tests.support.vision_models import image_placeholder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def two_images():
    """For Qwen2.5-VL, the first has windows cut short on both edges."""
    return [noise(168, 140), noise(60, 200, seed=1)]


def image_prompt(kind, images, before="Look at this", after="What do you see?"):
    text = before + "".join(f"{image_placeholder(kind)} and " for _ in images) + after
    return {"prompt": text, "multi_modal_data": {"image": images}}


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 10, **settings})


def load_reference(folder):
    model_class = transformers.AutoModelForImageTextToText
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def reference_logprobs(folder, token_ids, images, **processor_settings):
    """[tokens, vocabulary], with Transformers' own preprocessing."""
    model, token_ids = load_reference(folder), torch.tensor([token_ids])
    if model.config.model_type.startswith("qwen"):
        settings = json.loads(Path(folder, "preprocessor_config.json").read_text())
        inputs = dict(transformers.Qwen2VLImageProcessorPil(**settings)(images, return_tensors="pt")) if images else {}
        inputs["mm_token_type_ids"] = (token_ids == model.config.image_token_id).int()
    else:
        processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **processor_settings)
        inputs = processor([images], return_tensors="pt") if images else {}
    with torch.no_grad():
        return model(input_ids=token_ids, **inputs).logits[0].log_softmax(1)


def all_token_ids(result):
    return [*result.prompt_token_ids, *result.outputs[0].token_ids]


def largest_error(result, expected):
    """Over every logprob that the result has. `expected` has a row for each of its tokens."""
    positions = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    rows = expected[-1 - len(positions) : -1]
    assert rows.std(1).min() > 0.5, "near-uniform logits would match anything"
    pairs = zip(positions, rows, strict=True)
    return max(abs(entry.logprob - float(row[token])) for position, row in pairs for token, entry in position.items())
