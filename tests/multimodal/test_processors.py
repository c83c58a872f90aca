"""The processors that Octavo has its own code for, against Transformers'."""

import random

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from octavo import EngineArgs
from octavo.checkpoints.discovery import find_model
from octavo.errors import InvalidRequestError
from octavo.multimodal.processors.loading import load_processor
from octavo.multimodal.sources import take_images
from tests.support.image_prompts import reference_pixels
from tests.support.images import image_builder, noise


def processor_of(folder):
    return load_processor(find_model(EngineArgs(folder)).source)


@pytest.mark.parametrize("size", [(333, 217), (20, 31), (900, 5)])
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_pixels_are_the_same_to_the_bit(tiny_vision_model, kind, size):
    image, processor = noise(*size), processor_of(tiny_vision_model(kind))
    patches, expected = processor.cut(image, processor.settings), reference_pixels(tiny_vision_model(kind), [image])
    values, (_, rows, columns) = expected["pixel_values"], patches.grid
    if kind == "gemma3":
        values = values[0].unfold(1, 5, 5).unfold(2, 5, 5).permute(1, 2, 0, 3, 4).reshape(rows * columns, -1)
    elif kind.startswith("gemma4"):
        assert expected["image_position_ids"][0].amax(0).tolist() == [columns - 1, rows - 1]
        values = values[0, : rows * columns]
    if kind == "gemma4":
        values = values.view(rows // 3, 3, columns // 3, 3, -1).transpose(1, 2).flatten(0, 3)
    assert np.array_equal(patches.values, values)


def test_counts_of_tokens_for_any_shape(tiny_vision_model):
    rng, (qwen, gemma) = random.Random(0), (processor_of(tiny_vision_model(kind)) for kind in ("qwen3_vl", "gemma4"))
    for _ in range(3000):
        width, height = (int(2 ** rng.uniform(0, 13)) for _ in range(2))
        budget, fewest = rng.choice([70, 280, 1120]), rng.choice([4096, 65536])
        expected = np.prod(get_aspect_ratio_preserving_size(height, width, 4, budget * 9, 3)) // 144
        assert gemma.count_tokens(width, height, {"max_soft_tokens": budget}) == expected <= budget
        if max(width, height) <= 200 * min(width, height):
            settings = qwen.apply(qwen.settings, {"min_pixels": fewest, "max_pixels": 10**6})
            expected = np.prod(smart_resize(height, width, 32, fewest, 10**6)) // 1024
            assert qwen.count_tokens(width, height, settings) == expected


@pytest.mark.parametrize("text", ["@", "user\n@What?", "a\n\n@\nb", "@@", "@\n@ and @\n\n\n"])
def test_gemma3_s_newlines_join_those_of_the_text(tiny_vision_model, text):
    folder, images = tiny_vision_model("gemma3"), [Image.new("RGB", (8, 8))] * text.count("@")
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    theirs = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer, image_seq_length=36)
    text = text.replace("@", "<start_of_image>")
    request = image_builder(folder).from_prompt({"prompt": text, "multi_modal_data": {"image": images}}, None, "0")
    assert request.prompt_token_ids == theirs(images, text)["input_ids"][0]
    assert [image.length for image in request.images] == [36] * len(images)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "does not run pan-and-scan"),
        ("gemma3", {"pan_and_scan_max_num_crops": 2}, "does not run pan-and-scan"),
        ("gemma4", {"max_soft_tokens": 100}, "max_soft_tokens must be one of"),
        ("gemma4", {"max_pixels": 100}, "takes max_soft_tokens"),
    ],
)
def test_refused_settings(tiny_vision_model, kind, changes, words):
    with pytest.raises(InvalidRequestError, match=words):
        image_builder(tiny_vision_model(kind)).from_prompt({"prompt": "a", "mm_processor_kwargs": changes}, None, "0")


@pytest.mark.parametrize("part", ["video_url", "input_audio"])
def test_video_and_audio_are_refused_by_name(part):
    with pytest.raises(InvalidRequestError, match=f"{part}.* reads no video or audio"):
        take_images([{"role": "user", "content": [{"type": part, part: {}}]}], "")
