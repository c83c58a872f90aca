"""An image that a tool returned is shown if it can be, and is never a reason to refuse the conversation."""

import numpy as np
import pytest

from octavo.engine.chat import ChatOptions
from octavo.errors import InvalidRequestError
from tests.support.images import data_url, encoded, image_builder, noise, question

PICTURE = data_url(noise(56, 56))
_TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.tool_calls }}BODY{% endfor %}"
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' or m.role == 'user' %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def builder(vision_folder):
    return image_builder(vision_folder("qwen2_vl"), context=600, limit_mm_per_prompt={"image": 2})


def after_result(builder, *urls, text="Here", template=None, first=()):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    result = {**question(*urls, text=text)[0], "role": "tool", "tool_call_id": "1"}
    messages = [*question(*first), {"role": "assistant", "tool_calls": [call]}, result]
    return builder.from_conversation(messages, ChatOptions(chat_template=template), None, "0")


@pytest.mark.parametrize(
    "body", [_PARTS, "{% if m.role == 'tool' %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"]
)
@pytest.mark.parametrize("text", ["Here", ""])
def test_image_is_shown_by_a_template_that_wants_text_from_tools(builder, monkeypatch, body, text):
    monkeypatch.setitem(builder.chat_template.sources, "default", _TURNS.replace("BODY", body))
    request = after_result(builder, PICTURE, text=text)
    assert len(request.images) == 1
    assert request.prompt.endswith(f"[tool]{builder.images.placeholder}\n{text}")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (data_url(encoded(noise(56, 56), "GIF")), "is not a PNG, JPEG or WebP file"),
        (data_url(encoded(noise(56, 56))[:2000]), "is damaged"),
        (data_url(noise(1000, 2)), "has a shape"),
        ("picture.png", "has the URL"),
    ],
    ids=["gif", "cut", "thin", "path"],
)
def test_model_is_told_of_an_image_that_cannot_be_read(builder, url, words):
    request = after_result(builder, url, PICTURE)
    assert f"[An image is left out. It {words}" in request.prompt
    assert len(request.images) == 1
    with pytest.raises(InvalidRequestError, match=words):
        after_result(builder, first=[url])


def test_images_that_fill_the_context_are_left_out_and_none_is_read_twice(builder, monkeypatch):
    large = [data_url(noise(500, 500, seed)) for seed in range(2)]
    read, urls = builder.images._urls.read, []
    monkeypatch.setattr(builder.images._urls, "read", lambda url, time: urls.append(url) or read(url, time))
    request = after_result(builder, *large)
    assert (len(request.images), urls) == (1, large[::-1])
    assert "does not fit this model's context" in request.prompt


def test_oldest_results_lose_their_images_beyond_the_limit(builder):
    newest = data_url(noise(56, 56, 1))
    request = after_result(builder, PICTURE, newest, first=[PICTURE])
    assert request.prompt.count("more images than a prompt may hold") == 1
    assert np.array_equal(request.images[1].patches, after_result(builder, newest).images[0].patches)
