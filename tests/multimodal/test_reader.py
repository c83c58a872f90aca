import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer, Qwen2VLProcessor

from octavo import SamplingParams
from octavo.engine.chat import ChatOptions
from octavo.engine.input_processor import RequestOptions
from octavo.errors import CheckpointError, ConfigurationError, InvalidRequestError
from octavo.multimodal import reader
from tests.support.images import data_url, encoded, image_builder, noise, question
from tests.support.vision_models import image_placeholder
from tests.support.waiting import wait_until

QWEN = image_placeholder("qwen2_vl")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def ask(builder, messages, params=None, **options):
    return builder.from_conversation(messages, ChatOptions(), params, "0", RequestOptions(**options))


def complete(builder, images, text=QWEN, **keys):
    return builder.from_prompt({"prompt": text, "multi_modal_data": {"image": images}, **keys}, None, "0")


@pytest.fixture(scope="module")
def qwen(vision_folder):
    return image_builder(vision_folder("qwen2_vl"))


class QwenWithoutVideo(Qwen2VLProcessor):
    """The video processor needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("settings", [{}, {"size": {"shortest_edge": 6000, "longest_edge": 9000}}])
def test_qwen_equals_transformers(vision_folder, kind, settings):
    folder, pictures = vision_folder(kind), [noise(201, 93), noise(3, 40, 1)]
    theirs = QwenWithoutVideo(
        AutoImageProcessor.from_pretrained(folder, backend="pil"), AutoTokenizer.from_pretrained(folder), None
    )
    request = ask(image_builder(folder), question(*map(data_url, pictures)), mm_processor_kwargs=settings)
    assert request.prompt == theirs.tokenizer.apply_chat_template(
        [{"role": "user", "content": [*[{"type": "image"}] * 2, {"type": "text", "text": "What is this?"}]}],
        tokenize=False,
        add_generation_prompt=True,
    )
    wanted = theirs(text=request.prompt, images=pictures, return_tensors="np", add_special_tokens=False, **settings)
    assert request.prompt_token_ids == wanted["input_ids"][0].tolist()
    assert np.array_equal(np.concatenate([image.patches for image in request.images]), wanted["pixel_values"])
    assert [list(image.grid) for image in request.images] == wanted["image_grid_thw"].tolist()
    spans = [position for image in request.images for position in range(image.start, image.end)]
    assert spans == np.flatnonzero(wanted["input_ids"][0] == theirs.image_token_id).tolist()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 100}}),
        ("smolvlm", {"size": {"longest_edge": 40}}),
        (SMOLVLM, {"size": {"longest_edge": 1024}}),
    ],
)
@pytest.mark.slow
def test_idefics_equals_transformers(vision_folder, model, settings):
    folder, pictures = model if "/" in model else vision_folder(model), [noise(201, 93), noise(3, 40, 1)]
    theirs = AutoProcessor.from_pretrained(folder, backend="pil")
    request = ask(image_builder(folder), question(*map(data_url, pictures)), mm_processor_kwargs=settings)
    wanted = theirs(text=request.prompt, images=pictures, return_tensors="pt", add_special_tokens=False, **settings)
    assert request.prompt_token_ids == wanted["input_ids"][0].tolist()
    assert wanted["pixel_attention_mask"].all()
    tiles = wanted["pixel_values"][0]
    patch = tiles.shape[-1] // request.images[0].grid[1]
    patches = torch.nn.functional.unfold(tiles, patch, stride=patch).transpose(1, 2).flatten(0, 1)
    assert np.array_equal(np.concatenate([image.patches for image in request.images]), patches.numpy())
    for image in request.images:
        span = request.prompt_token_ids[image.start : image.end]
        assert span[0] == span[-1] == theirs.image_token_id
        assert span.count(theirs.image_token_id) == image.grid[0] * theirs.image_seq_len


def test_every_form_of_one_picture_gives_the_same_request(qwen):
    picture = noise(60, 90)
    array, first = np.array(picture), complete(qwen, picture)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    requests = [complete(qwen, form) for form in ([picture], array, array / 255, tensor, tensor[None], tensor / 255)]
    token_ids = qwen.tokenizer.encode(QWEN)
    requests.append(complete(qwen, data_url(picture), text=None, prompt_token_ids=token_ids))
    for request in requests:
        assert request.prompt_token_ids == first.prompt_token_ids
        assert request.images[0].digest == first.images[0].digest
    for part in ({"type": "image_pil", "image_pil": picture}, {"type": "image", "image": picture}):
        assert ask(qwen, [{"role": "user", "content": [part]}]).images[0].digest == first.images[0].digest


def test_a_template_for_strings_gets_the_placeholder(qwen):
    chat = ChatOptions(chat_template="{{ messages[0].content }}")
    request = qwen.from_conversation(question(data_url(noise(56, 56)), text="Hi"), chat, None, "0")
    assert (request.prompt, len(request.images)) == (f"{QWEN}\nHi", 1)


def test_digests_tell_pixels_shapes_and_settings_apart(qwen):
    pictures = [Image.new("RGB", size, colour) for size in ((32, 128), (128, 32)) for colour in ("red", "blue")]
    requests = [complete(qwen, picture) for picture in pictures]
    requests.append(complete(qwen, pictures[0], mm_processor_kwargs={"min_pixels": 10000}))
    assert len({request.images[0].digest for request in requests}) == 5


def test_the_cache_keeps_what_was_used_last(vision_folder):
    # Room for two images of 16 patches.
    builder = image_builder(vision_folder("qwen2_vl"), mm_processor_cache_gb=2.5 * 16 * 1176 * 4 / 2**30)

    def patches(seed):
        return complete(builder, data_url(noise(56, 56, seed))).images[0].patches

    first, second = patches(0), patches(1)
    assert patches(0) is first
    patches(2)
    assert patches(0) is first
    assert patches(1) is not second


@pytest.mark.parametrize("source", [data_url(noise(56, 56)), noise(56, 56)], ids=["file", "pixels"])
def test_only_prompts_with_one_salt_share_an_image(qwen, source):
    first, again, other, plain = (complete(qwen, source, cache_salt=salt).images[0] for salt in ("a", "a", "b", None))
    assert again.patches is first.patches
    assert len({id(image.patches) for image in (first, other, plain)}) == 3
    # The digest also keys the tower's encodings.
    assert len({image.digest for image in (first, other, plain)}) == 3


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_or_drops_whole_images(qwen, side):
    messages = question(data_url(noise(56, 56)), data_url(noise(84, 56)))
    whole = ask(qwen, messages)
    length = len(whole.prompt_token_ids)
    for keep in range(1, length + 1):
        low, high = (length - keep, length) if side == "left" else (0, keep)
        params = SamplingParams(truncate_prompt_tokens=keep)
        if any(image.start < edge < image.end for image in whole.images for edge in (low, high)):
            with pytest.raises(InvalidRequestError, match="cut through image"):
                ask(qwen, messages, params, truncation_side=side)
            continue
        request = ask(qwen, messages, params, truncation_side=side)
        assert request.prompt_token_ids == whole.prompt_token_ids[low:high]
        assert [(image.digest, image.start) for image in request.images] == [
            (image.digest, image.start - low) for image in whole.images if low <= image.start < high
        ]


@pytest.mark.parametrize(
    ("settings", "changes", "words"),
    [
        ({"context": 100}, None, "maximum context length is 100 tokens, but image 1 needs at least 100"),
        ({"max_image_pixels": 70000}, None, "280 x 280 pixels.*--max-image-pixels"),
        ({"max_image_bytes": 50}, None, "--max-image-bytes"),
        ({"max_image_pixels": 100000}, {"min_pixels": 200000}, "scaled up"),
        ({"mm_processor_kwargs": {"max_pixels": 5000}}, {"size": {"longest_edge": 6000}}, "larger images"),
        ({"mm_processor_kwargs": {"max_pixels": 5000}}, {"min_pixels": 6000}, "at most max_pixels"),
        ({}, {"max_pixel": 5000}, "not 'max_pixel'. Did you mean max_pixels"),
        ({}, {"max_pixels": "5000"}, "max_pixels must be"),
        ({}, {"size": 5}, "size must be"),
        ({}, [1], "mm_processor_kwargs must be"),
        ({"limit_mm_per_prompt": {"image": 0}}, None, "allows no images"),
    ],
)
def test_refused_before_decoding(vision_folder, monkeypatch, settings, changes, words):
    monkeypatch.delattr(reader, "upright_rgb")
    builder = image_builder(vision_folder("qwen2_vl"), **settings)
    with pytest.raises(InvalidRequestError, match=words):
        ask(builder, question(data_url(Image.new("RGB", (280, 280)))), mm_processor_kwargs=changes)


def test_refused_prompts(qwen, vision_folder, tiny_llama):
    picture = noise(56, 56)
    url = data_url(picture)
    one_only = image_builder(vision_folder("qwen2_vl"), limit_mm_per_prompt={"image": {"count": 1}, "video": 0})
    as_vllm = image_builder(vision_folder("qwen2_vl"), allow_special_tokens_in_messages=True)
    assert len(ask(qwen, question(url, text=QWEN)).images) == 1
    for words, call in {
        "0 image placeholder.* but 1 image": lambda: complete(qwen, picture, "Hello"),
        "1 image placeholder.* but 0 image": lambda: qwen.from_prompt(QWEN, None, "0"),
        "out of the text": lambda: ask(as_vllm, question(url, text=QWEN)),
        "At most 1 image": lambda: ask(one_only, question(url, url)),
        "reads only text": lambda: ask(image_builder(tiny_llama), question(url)),
        "Image 2 is damaged": lambda: ask(qwen, question(url, data_url(encoded(picture)[:500]))),
        "aspect ratio": lambda: complete(qwen, noise(500, 2)),
        "not int": lambda: complete(qwen, 1),
        "has the shape": lambda: complete(qwen, np.zeros((5, 6, 7))),
        "Do not normalise": lambda: complete(qwen, torch.full((3, 8, 8), -1.0)),
        "'video'": lambda: qwen.from_prompt({"prompt": "a", "multi_modal_data": {"video": picture}}, None, "0"),
    }.items():
        with pytest.raises(InvalidRequestError, match=words):
            call()


@pytest.mark.parametrize(
    ("stored", "words"),
    [(None, "has no preprocessor_config"), ({"patch_size": 16}, "patch_size is 16"), ({"image_std": [1, 1]}, "std")],
)
def test_a_bad_preprocessor_config_is_refused(vision_folder, tmp_path, stored, words):
    path = Path(shutil.copytree(vision_folder("qwen2_vl"), tmp_path / "model"), "preprocessor_config.json")
    path.unlink() if stored is None else path.write_text(json.dumps(stored))
    with pytest.raises(CheckpointError, match=words):
        image_builder(str(path.parent))


def test_settings_nested_as_transformers_5_saves_them(vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder("idefics3"), tmp_path / "model")
    AutoProcessor.from_pretrained(folder, backend="pil", do_image_splitting=False).save_pretrained(folder)
    assert complete(image_builder(str(folder)), noise(200, 200), "<image>").images[0].grid == (1, 6, 6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mm_processor_kwargs": {"num_crops": 4}}, "num_crops"),
        ({"limit_mm_per_prompt": {"images": 1}}, "Did you mean image"),
        ({"limit_mm_per_prompt": {"image": -1}}, "0 or more"),
        ({"allowed_local_media_path": "no/such/folder"}, "must be a folder"),
        ({"allowed_media_domains": ["https://images.test"]}, "no scheme"),
    ],
)
def test_bad_arguments(vision_folder, settings, words):
    with pytest.raises(ConfigurationError, match=words):
        image_builder(vision_folder("qwen2_vl"), **settings)


@pytest.mark.parametrize("step", ["open_image", "upright_rgb", "_digest"])
@pytest.mark.parametrize("fault", [MemoryError, OverflowError, IndexError])
def test_any_fault_on_an_image_is_its_request_s(qwen, monkeypatch, step, fault):
    def fail(*values):
        raise fault

    with monkeypatch.context() as patch, pytest.raises(InvalidRequestError, match=f"Image 1 .*{fault.__name__}"):
        patch.setattr(reader, step, fail)
        complete(qwen, noise(56, 56))
    assert complete(qwen, noise(56, 56)).images


@pytest.mark.parametrize(("side", "most"), [(112, 1), (56, 4)])
def test_large_images_are_decoded_one_at_a_time(vision_folder, monkeypatch, side, most):
    builder = image_builder(vision_folder("qwen2_vl"), max_image_pixels=112 * 112)
    decode, inside, release = reader.upright_rgb, [], threading.Event()

    def held(image):
        inside.append(image)
        release.wait()
        return decode(image)

    monkeypatch.setattr(reader, "upright_rgb", held)
    with ThreadPoolExecutor(8) as pool:
        requests = pool.map(lambda seed: complete(builder, noise(side, side, seed)), range(8))
        try:
            wait_until(lambda: len(inside) >= most)
            # Time for one more to get in, if it can.
            time.sleep(0.1)
            assert len(inside) == most
        finally:
            release.set()
        assert len(list(requests)) == 8


def test_a_long_data_url_may_be_escaped_throughout(qwen):
    header, payload = data_url(noise(168, 168)).split(",")
    expected = complete(qwen, f"{header},{payload}").images[0].digest
    for plain in range(3):
        escaped = payload[:plain] + "".join(f"%{ord(letter):02X}" for letter in payload[plain:])
        assert complete(qwen, f"{header},{escaped}").images[0].digest == expected
