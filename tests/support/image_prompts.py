"""Prompts with images, and Transformers' logprobs for what Octavo made of them."""

import ast
import math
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
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(folder, dtype=torch.float32, **eager).eval()


def reference_pixels(folder, images, **settings):
    """What Transformers' image processor makes of one prompt's images."""
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    names = {"qwen": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4", "": "Idefics3"}
    name = next(name for start, name in names.items() if model_type.startswith(start))
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder, **settings)
    inputs = dict(processor([images] if name == "Idefics3" else images, return_tensors="pt"))
    if model_type == "gemma4_unified":
        inputs["pixel_values"], inputs["image_position_ids"] = _merge_patches(inputs, processor.pooling_kernel_size)
    return {key: value for key, value in inputs.items() if not key.startswith("num_")}


def _merge_patches(inputs, side):
    """The unified models' processor is Gemma 4's and one more function, but its module needs torchvision."""
    path = Path(transformers.__file__).parent / "models/gemma4_unified/image_processing_gemma4_unified.py"
    [function] = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") == "patches_merge"]
    names = {"math": math, "torch": torch}
    exec(compile(ast.Module([function], []), path, "exec"), names)
    merged = []
    for values, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        real = positions[:, 0] >= 0
        merged.append(names["patches_merge"](values[None, real], positions[None, real], int(real.sum()) // side**2))
    tables = [[table[0] for table in part] for part in zip(*merged, strict=True)]
    return [torch.nn.utils.rnn.pad_sequence(part, True, fill) for part, fill in zip(tables, (0, -1), strict=True)]


def reference_inputs(folder, model, token_ids, images, **processor_settings):
    config, token_ids = model.config, torch.tensor([token_ids])
    inputs = reference_pixels(folder, images, **processor_settings) if images else {}
    if config.model_type.startswith(("qwen", "gemma")):
        types = (token_ids == config.image_token_id).int()
        inputs["token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"] = types
    if config.model_type == "gemma4_unified":
        # Left to itself, its forward pass lets an image's tokens see each other in the full layers too. This mask of
        # the same class does not, and nor do the other Gemma 4 models or llama.cpp.
        embedded = torch.zeros(*token_ids.shape, 1)
        inputs["attention_mask"] = model.create_masks_for_generate(config, embedded, None, None, None, types)
    return {"input_ids": token_ids, **inputs}


def reference_logprobs(folder, token_ids, images, **processor_settings):
    """[tokens, vocabulary], with Transformers' own preprocessing."""
    model = load_reference(folder)
    with torch.no_grad():
        return (
            model(**reference_inputs(folder, model, token_ids, images, **processor_settings)).logits[0].log_softmax(1)
        )


def all_token_ids(result):
    return [*result.prompt_token_ids, *result.outputs[0].token_ids]


def largest_error(result, expected):
    """Over every logprob that the result has. `expected` has a row for each of its tokens."""
    positions = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    rows = expected[-1 - len(positions) : -1]
    assert rows.std(1).min() > 0.5, "near-uniform logits would match anything"
    pairs = zip(positions, rows, strict=True)
    return max(abs(entry.logprob - float(row[token])) for position, row in pairs for token, entry in position.items())
