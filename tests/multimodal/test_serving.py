import argparse
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import anthropic
import openai
import pytest
from PIL import Image, ImageDraw

from octavo import LLM, AsyncLLM, EngineArgs, SamplingParams
from octavo.checkpoints.discovery import find_model
from octavo.errors import InvalidRequestError
from octavo.multimodal.sources import ImageSource
from octavo.multimodal.startup import start_images
from tests.multimodal.web import fake_web, reply
from tests.support.app import served_in_process
from tests.support.images import data_url, encoded, noise, question
from tests.support.server import PATIENCE_SECONDS, running_server

PICTURE = noise(140, 112)
SMALL = {"mm_processor_kwargs": {"max_pixels": 5000}}


@pytest.fixture(scope="module")
def served(vision_folder):
    engine = AsyncLLM.from_engine_args(EngineArgs(vision_folder("qwen2_vl"), num_threads=1, image_fetch_timeout=300))
    with served_in_process(engine) as running:
        yield running
    engine.shutdown()


def chat(served, messages, **extra):
    return served.client.chat.completions.create(
        model="", messages=messages, max_tokens=6, temperature=0, extra_body={"return_token_ids": True, **extra}
    )


def test_every_route_and_the_python_api_agree(served, vision_folder):
    url = data_url(PICTURE)
    wanted = chat(served, question(url), **SMALL)
    text, count = wanted.choices[0].message.content, wanted.usage.prompt_tokens
    assert chat(served, question(url)).usage.prompt_tokens == count + 20 - 4
    assert chat(served, question(data_url(noise(140, 112, 1))), **SMALL).choices[0].message.content != text

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is this?"}]
    response = served.client.responses.create(
        model="", input=[{"role": "user", "content": content}], max_output_tokens=6, temperature=0, extra_body=SMALL
    )
    assert (response.output_text, response.usage.input_tokens) == (text, count)

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What is this?"}]
    shared = {"model": "", "messages": [{"role": "user", "content": content}]}
    with anthropic.Anthropic(base_url=served.url, api_key="unused") as client:
        message = client.messages.create(**shared, max_tokens=6, extra_body={**SMALL, "temperature": 0})
        assert message.content[0].text == text
        assert client.messages.count_tokens(**shared, extra_body=SMALL).input_tokens == count

    body = json.dumps({"messages": question(url), **SMALL}).encode()
    with urlopen(Request(f"{served.url}/tokenize", body, {"content-type": "application/json"})) as answer:
        assert json.load(answer)["tokens"] == wanted.prompt_token_ids

    params = SamplingParams(temperature=0, max_tokens=6)
    with LLM(vision_folder("qwen2_vl"), num_threads=1) as llm:
        (output,) = llm.chat(question(url), params, use_tqdm=False, **SMALL)
        prompt = {"prompt": output.prompt, "multi_modal_data": {"image": PICTURE}}
        outputs = [output, *llm.generate(prompt, params, **SMALL), *llm.generate(prompt | SMALL, params)]
        assert [each.outputs[0].text for each in outputs] == [text] * 3
        assert "".join(each.outputs[0].text for each in llm.stream(prompt, params, **SMALL)) == text


def test_a_bad_image_is_a_400_that_names_it(served):
    with pytest.raises(openai.BadRequestError, match="Image 2 is not a PNG") as refusal:
        chat(served, question(data_url(PICTURE), data_url(b"<html>")), stream=True)
    assert refusal.value.param == "messages[0].content[1]"


def test_slow_fetches_hold_up_no_other_request(served, monkeypatch):
    # More than asyncio's own threads, which are at most 32.
    count, arrived = 34, threading.Semaphore(0)
    with ThreadPoolExecutor(count) as clients, fake_web(monkeypatch) as web:

        def page(write):
            arrived.release()
            web.closing.wait()
            write(reply(encoded(PICTURE)))

        web.pages["/a"] = page
        slow = [clients.submit(chat, served, question(web.url("/a")), **SMALL) for _ in range(count)]
        assert all(arrived.acquire(timeout=PATIENCE_SECONDS) for _ in slow)
        chat(served, question())
        wanted = chat(served, question(data_url(PICTURE)), **SMALL).choices[0].token_ids
        assert not any(call.done() for call in slow)
    assert [call.result().choices[0].token_ids for call in slow] == [wanted] * count


def test_an_engine_without_the_tower_refuses_images(vision_folder):
    source = find_model(arguments := EngineArgs(vision_folder("qwen2_vl"))).source
    images = start_images(arguments, source, None, has_tower=False)
    with pytest.raises(InvalidRequestError, match="without its vision tower"):
        images.spell([1], [ImageSource(PICTURE, "messages")], {}, "messages")


@pytest.mark.parametrize("text", ["image=2,video=0", '{"image": 2, "video": 0}'])
def test_both_forms_of_the_limit_flag(text):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(["--model", "m", "--limit-mm-per-prompt", text]))
    assert arguments.limit_mm_per_prompt == {"image": 2, "video": 0}


@pytest.mark.slow
def test_smolvlm_describes_a_drawing_as_it_streams():
    picture = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(picture).ellipse((80, 80, 320, 320), fill="red")
    flags = ["--max-model-len", "512", "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']
    with running_server("HuggingFaceTB/SmolVLM-256M-Instruct", *flags) as server:
        chunks = server.client.chat.completions.create(
            model=server.model,
            messages=question(data_url(picture), text="Describe this image."),
            max_tokens=24,
            temperature=0,
            stream=True,
        )
        pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert len(pieces) > 2
    assert "red" in "".join(pieces).lower().split()
    assert "circle" in "".join(pieces).lower()
