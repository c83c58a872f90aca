"""Huge prompts. The oracle is the library on the whole text."""

import dataclasses
import random
import sys
import threading

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers

from octavo import SamplingParams
from octavo.engine.chat import ChatOptions
from octavo.engine.input_processor import RequestOptions
from octavo.errors import InvalidRequestError
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.long_text import LongTexts
from tests.engine.fake_model import CONTEXT, fake_parts, ids
from tests.support.images import image_builder, noise
from tests.support.text import english_text
from tests.support.vision_models import image_placeholder

STYLES = ["byte_level", "byte_fallback", "metaspace"]
LONG = 140_000


@pytest.fixture(scope="module")
def huge():
    return english_text() * 5000


def long_texts(backend, context=CONTEXT):
    config = dataclasses.replace(fake_parts()[0].config, max_model_len=context)
    return LongTexts(Tokenizer(backend, {}), config)


def ask(builder, way, text, **params):
    if way == "chat":
        messages = [{"role": "user", "content": text}]
        return builder.from_conversation(messages, ChatOptions(), SamplingParams(**params), "0")
    if way == "bad_words":
        return builder.from_prompt("hi", SamplingParams(bad_words=[text]), "0")
    return builder.from_prompt(text, SamplingParams(**params), "0")


@pytest.mark.parametrize(("way", "field"), [("prompt", "prompt"), ("chat", "messages"), ("bad_words", "bad_words")])
def test_fifty_megabytes_are_refused_from_their_start(huge, tokenized_chars, way, field):
    with pytest.raises(InvalidRequestError, match="context") as caught:
        ask(fake_parts()[0], way, huge)
    assert len(huge) > 50e6 and sum(tokenized_chars) < 20_000
    assert caught.value.field == field and len(str(caught.value)) < 300


def test_so_is_a_prompt_with_an_image(huge, tokenized_chars, tiny_vision_model):
    builder = image_builder(tiny_vision_model("qwen2_vl"))
    prompt = {"prompt": image_placeholder("qwen2_vl") + huge, "multi_modal_data": {"image": noise(56, 56)}}
    for keep, words in ((None, "maximum context length"), (50, "--max-prompt-chars")):
        with pytest.raises(InvalidRequestError, match=words):
            builder.from_prompt(prompt, SamplingParams(truncate_prompt_tokens=keep), "0")
    assert sum(tokenized_chars) < 40 * builder.config.max_model_len + 20_000


def test_a_moderate_text_is_refused_with_both_lengths():
    with pytest.raises(InvalidRequestError, match="256 tokens, but the prompt has 100000 "):
        ask(fake_parts()[0], "prompt", "a" * 100_000)


def test_truncation_reads_little_more_than_it_keeps(huge, tokenized_chars):
    builder, params = fake_parts()[0], SamplingParams(truncate_prompt_tokens=100)
    for side, kept in (("left", huge[-100:]), ("right", huge[:100])):
        assert builder.from_prompt(huge, params, "0", RequestOptions(truncation_side=side)).prompt_token_ids == ids(
            kept
        )
    assert sum(tokenized_chars) < 20_000
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        ask(builder, "prompt", huge, truncate_prompt_tokens=10**9)
    with pytest.raises(InvalidRequestError, match="surrogate"):
        ask(builder, "prompt", "\ud800" + huge[:LONG], truncate_prompt_tokens=5)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_truncated_tokens_are_those_of_the_whole_text(tokenizer_files, style, seed):
    backend, numbers = tokenizers.Tokenizer.from_str(tokenizer_files[style]), random.Random(seed)
    parts = ["the object ", "日本語", " " * 30, "\n", "1234567", "</s>", "cafe\u0301", "🦜", "_" * 501, "s" * 3001]
    text = "".join(numbers.choices(parts, [200, 20, 5, 5, 5, 5, 5, 5, 2, 1], k=7000))
    whole, texts = backend.encode(text).ids, long_texts(backend, 4096)
    assert len(text) > LONG
    for keep in (1, 300, 4096):
        assert len(texts.shortened(text, keep, "left")) < len(text)
        assert texts.encode_prompt(text, True, "prompt", keep, "left")[-keep:] == whole[-keep:]
        assert texts.encode_prompt(text, True, "prompt", keep, "right")[:keep] == whole[:keep]


def test_a_cut_does_not_shift_the_pairs_in_a_long_word():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "aa": 1, " ": 2}, [("a", "a")]))
    text = "a " * LONG + "a" * 30_001
    assert long_texts(backend).encode_prompt(text, True, "prompt", 3, "left")[-3:] == [1, 1, 0]


def swallowing(**flags):
    return lambda backend: backend.add_special_tokens([AddedToken("<x>", **flags)])


def normalizing(normalizer):
    return lambda backend: setattr(backend, "normalizer", normalizer)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (swallowing(lstrip=True), "a" + " \n\u3000" * LONG + "<x>"),
        (swallowing(rstrip=True), "<x>" + "\t" * LONG + "a"),
        (normalizing(normalizers.Strip()), "\n" * LONG + "a"),
        (normalizing(normalizers.Replace(Regex(r"\s+"), " ")), "a" + "\n " * LONG + "b"),
        (normalizing(normalizers.Replace(Regex("<!--.*-->"), "")), "a<!--" + "b c " * LONG + "-->"),
        (normalizing(normalizers.Replace("-", "")), "a" + "-" * LONG),
        (normalizing(normalizers.StripAccents()), "a" + "\u0301" * LONG),
        (lambda backend: backend.add_tokens([" " * 1000]), " " * 200_000),
    ],
    ids=["lstrip", "rstrip", "strip", "spaces", "comment", "deleted", "accents", "long token"],
)
def test_a_long_text_that_fits_gets_its_tokens(tokenizer_files, change, text):
    backend = tokenizers.Tokenizer.from_str(tokenizer_files["byte_level"])
    change(backend)
    whole = backend.encode(text).ids
    assert len(whole) < CONTEXT
    assert long_texts(backend).encode_prompt(text, True, "prompt", None, "left") == whole


def test_a_text_that_gives_few_tokens_is_still_bounded(tokenized_chars):
    # The tokenizer drops what it does not know.
    text = "é" * 1_000_000 + "a"
    with pytest.raises(InvalidRequestError, match=r"1,000,001 characters.*200,000.*--max-prompt-chars"):
        ask(fake_parts(max_prompt_chars=200_000)[0], "prompt", text)
    assert sum(tokenized_chars) <= 200_000
    assert ask(fake_parts()[0], "prompt", text).prompt_token_ids == ids("a")


@pytest.mark.parametrize("way", ["encode", "decode"])
def test_other_threads_run_meanwhile(way):
    tokenizer = fake_parts()[0].tokenizer
    work = (lambda: tokenizer.encode("a" * 300_000)) if way == "encode" else lambda: tokenizer.decode([97] * 300_000)
    events, begun = [], threading.Event()
    other = threading.Thread(target=lambda: begun.wait() and events.append("other"))
    other.start()
    # With this interval, a thread loses the GIL only where it gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        begun.set()
        for _ in range(50):
            work()
            if events:
                break
        assert events
    finally:
        sys.setswitchinterval(interval)
        other.join()
