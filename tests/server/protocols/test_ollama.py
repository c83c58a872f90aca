"""Ollama's API, through its own client and LangChain's."""

import json
import math
import shutil
from contextlib import ExitStack

import ollama
import pytest
import requests
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel
from transformers import AutoTokenizer

from octavo import AsyncLLM, EngineArgs
from octavo.errors import GenerationError, InvalidRequestError
from octavo.server.http import responses
from octavo.server.ollama.options import read_keep_alive
from tests.support.app import served_in_process
from tests.support.calls import HELLO
from tests.support.images import data_url, encoded, noise, question
from tests.support.pooling_models import save_pooling_model

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
GREEDY = {"temperature": 0, "num_predict": 6}


def weather(city: str) -> str:
    """Gives the weather.

    Args:
        city: Its name.
    """
    return "rain"


@pytest.fixture
def client(served):
    with ollama.Client(served.url) as client:
        yield client


@pytest.fixture
def start():
    """Serves a folder until the test ends."""
    with ExitStack() as stack:

        def start(folder, arguments=None, **options):
            engine = AsyncLLM.from_engine_args(EngineArgs(str(folder), num_threads=1, **(arguments or {})))
            stack.callback(engine.shutdown)
            served = stack.enter_context(served_in_process(engine, served_model_name=["m"], **options))
            served.ollama = stack.enter_context(ollama.Client(served.url))
            return served

        yield start


def test_chat_and_generate_give_what_openai_s_routes_give(served, client):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = served.openai.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_tokens=6, logprobs=True, top_logprobs=2
    )
    text, usage = expected.choices[0].message.content, expected.usage
    reply = client.chat("tiny:latest", messages, options=GREEDY, logprobs=True, top_logprobs=2)
    assert (reply.model, reply.message.content, reply.done, reply.done_reason) == ("tiny:latest", text, True, "length")
    assert (reply.prompt_eval_count, reply.eval_count) == (usage.prompt_tokens, 6)
    assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration > 2
    assert [(entry.logprob, len(entry.top_logprobs)) for entry in reply.logprobs] == [
        (entry.logprob, 2) for entry in expected.choices[0].logprobs.content
    ]
    *pieces, last = client.generate("tiny", "Hello", system="Be brief.", options=GREEDY, stream=True)
    assert "".join(piece.response for piece in pieces) == text and not any(piece.done for piece in pieces)
    assert (last.response, last.done, last.eval_count) == ("", True, 6)
    plain = served.openai.completions.create(model="tiny", prompt="Hello", temperature=0, max_tokens=6).choices[0].text
    for form in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        assert client.generate("tiny", "Hello", options=GREEDY, **form).response == plain


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_a_call_come_apart_and_go_back_into_the_prompt(served, client, stream):
    served.script = f"<think>Look it up.</think>{CALL}"
    reply = client.chat("tiny", HELLO, tools=[weather], think=True, stream=stream)
    parts = [part.message for part in reply] if stream else [reply.message]
    (call,) = [call for part in parts for call in part.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    assert "".join(part.thinking or "" for part in parts) == "Look it up."
    other = {"function": {"name": "time", "arguments": {}}}
    history = [*HELLO, {"role": "assistant", "thinking": "Hm.", "tool_calls": [call, other]}]
    history += [{"role": "tool", "tool_name": "time", "content": "noon"}, {"role": "tool", "content": "rain"}]
    served.script = "Wet."
    assert client.chat("tiny", history, tools=[weather], think=False).message.content == "Wet."
    assert f"<think>Hm.</think>{CALL}" in served.prompt and served.prompt.endswith("[assistant]<think></think>")
    assert "[tool call00001]noon" in served.prompt and "[tool call00000]rain" in served.prompt


def test_a_call_that_is_cut_short_is_not_sent(served, client):
    served.script = CALL
    length = len(served.engine.text_tokenizer.encode(CALL.partition("slo")[0]))
    reply = client.chat("tiny", HELLO, tools=[weather], think="low", options={"num_predict": length})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)
    assert served.prompt.endswith("[assistant low]")


def test_each_option_reaches_the_engine(served, client):
    options = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "min_p": 0.1, "seed": 3, "stop": ["zq"]}
    options |= {"presence_penalty": 0.2, "frequency_penalty": 0.3}
    harmless = {"num_gpu": 99, "num_thread": 8, "mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1.0, "use_mmap": False}
    client.chat("tiny", HELLO, options={**options, **harmless, "repeat_penalty": 1.2, "num_predict": 2})
    expected = {**options, "repetition_penalty": 1.2, "penalty_last_n": 64, "max_tokens": 2}
    assert {name: getattr(served.request.params, name) for name in expected} == expected
    length = len(served.request.prompt_token_ids)
    served.script = "A long answer that goes on and on."
    reply = client.chat("tiny", HELLO, options={"num_ctx": length + 3, "num_predict": -1, "repeat_last_n": 9})
    assert (reply.eval_count, reply.done_reason, served.request.params.penalty_last_n) == (3, "length", 9)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *(({"options": {name: 2}}, f"options.{name}") for name in ("mirostat", "typical_p", "tfs_z", "num_ctx")),
        ({"options": {"repeat_penalty": 1.1, "penalize_newline": False}}, "options.penalize_newline"),
        ({"options": {"repeat_penalty": -1}}, "options.repeat_penalty"),
        ({"options": {"temprature": 1}}, "temperature"),
        ({"context": [1]}, "context"),
        ({"template": "{{ .System }}"}, "template"),
        ({"raw": True, "system": "a"}, "system"),
        ({"suffix": "a"}, "suffix"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"format": {"type": "nothing"}}, "format"),
        ({"images": [b"image"]}, "only text"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(client, fields, name):
    with pytest.raises(ollama.ResponseError, match=name) as refusal:
        client.generate("tiny", "Hello", **fields)
    assert refusal.value.status_code == 400


def test_durations_are_read_as_go_writes_them():
    given = [0, 90, -1, "0", "-1m", "1h30m", "1.5s", "300ms", "24h", "600"]
    assert list(map(read_keep_alive, given)) == [0, 90, math.inf, 0, math.inf, 5400, 1.5, 0.3, 86400, 600]
    for text in ("", "m", "5 m", "1d", "1h-5m", "nan", math.nan):
        with pytest.raises(InvalidRequestError):
            read_keep_alive(text)


def test_a_stream_stays_readable_while_it_waits_and_when_it_fails(served, client, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.0001)
    served.script, served.failure = "Some words", GenerationError("NaN logits")
    with pytest.raises(ollama.ResponseError, match="NaN logits"):
        list(client.chat("tiny", HELLO, stream=True))


def test_listings(served, client):
    listed = client.list().models
    assert [model.model for model in listed] == [served.name, "tiny"]
    assert listed[0].size > 100_000 and (listed[0].details.format, listed[0].details.family) == ("safetensors", "llama")
    shown = client.show("tiny")
    assert shown.modelinfo["llama.context_length"] == 50_000
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert client.chat("tiny", keep_alive=0).done_reason == "load"
    assert [model.context_length for model in client.ps().models] == [50_000]
    assert client.pull("tiny").status == next(client.pull("tiny", stream=True)).status == "success"
    assert json.loads(served.fetch("/api/version")[1])["version"].count(".") == 2
    with pytest.raises(ollama.ResponseError, match="This server has") as refusal:
        client.show("other")
    assert refusal.value.status_code == 404


def test_langchain(served):
    class Verdict(BaseModel):
        is_wet: bool

    chat = ChatOllama(model="tiny", base_url=served.url, validate_model_on_init=True, reasoning=True)
    served.script = f"<think>Hm.</think>{CALL}"
    asked = chat.bind_tools([weather]).invoke("Hello")
    (call,) = asked.tool_calls
    assert (call["name"], call["args"], asked.additional_kwargs["reasoning_content"]) == (
        "weather",
        {"city": "Oslo"},
        "Hm.",
    )
    served.script = "Wet."
    answer = chat.bind_tools([weather]).invoke(
        [HumanMessage("Hello"), asked, ToolMessage("rain", tool_call_id=call["id"])]
    )
    assert answer.content == "Wet." and "]rain<|im_end|>" in served.prompt
    assert answer.usage_metadata["input_tokens"] == len(served.request.prompt_token_ids)
    assert "".join(OllamaLLM(model="tiny", base_url=served.url).stream("Hello")) == "Wet."
    served.script = None
    plain = ChatOllama(model="tiny", base_url=served.url, reasoning=False, seed=1)
    assert isinstance(plain.with_structured_output(Verdict).invoke("Hello"), Verdict)


def test_embeddings_the_key_and_a_body_with_no_type(start, tmp_path):
    save_pooling_model(tmp_path)
    served = start(tmp_path, {"runner": "pooling"}, api_key=["unused"])
    with pytest.raises(ollama.ResponseError) as refusal:
        served.ollama.embed("m", "a")
    assert refusal.value.status_code == 401
    key, texts = {"Authorization": "Bearer unused"}, ["Snow is white", "Rain"]
    expected = served.client.post("/embeddings", body={"input": texts, "normalize": True}, cast_to=object)["data"]
    embedder = OllamaEmbeddings(model="m", base_url=served.url, client_kwargs={"headers": key})
    assert embedder.embed_documents(texts) == [item["embedding"] for item in expected]
    with ollama.Client(served.url, headers=key) as client:
        assert client.embeddings("m", "Rain").embedding == expected[1]["embedding"]
        assert client.embed("m", "Snow " * 5000).prompt_eval_count == served.engine.config.max_model_len
        with pytest.raises(ollama.ResponseError, match="context length"):
            client.embed("m", "Snow " * 5000, truncate=False)
    for headers, status in (({}, 200), ({"Origin": "https://page.example"}, 400)):
        reply = requests.post(f"{served.url}/api/embed", '{"input": "a"}', headers=key | headers, timeout=60)
        assert reply.status_code == status


@pytest.mark.slow
def test_images(start, tiny_vision_model):
    served, image = start(tiny_vision_model("qwen2_vl")), encoded(noise(56, 56))
    expected = served.client.chat.completions.create(
        model="m", messages=question(data_url(image)), temperature=0, max_tokens=6
    )
    reply = served.ollama.chat("m", [{"role": "user", "content": "What is this?", "images": [image]}], options=GREEDY)
    generated = served.ollama.generate("m", "What is this?", images=[image], options=GREEDY)
    assert reply.message.content == generated.response == expected.choices[0].message.content
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert "vision" in served.ollama.show("m").capabilities
    with pytest.raises(ollama.ResponseError, match=r"images\[1\]"):
        served.ollama.generate("m", "a", images=[image, b"no image"])
    with pytest.raises(ollama.ResponseError, match="does not support thinking"):
        served.ollama.chat("m", HELLO, think=True)


def test_a_suffix_makes_a_prompt_that_fills_in_the_middle(start, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "coder")
    saved = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    # The last four tokens of the vocabulary become Qwen's, which are not marked as special.
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    vocabulary = list(saved["model"]["vocab"])[:-4] + marks
    saved["model"] |= {
        "vocab": {token: n for n, token in enumerate(vocabulary)},
        "merges": saved["model"]["merges"][:-4],
    }
    plain = {**saved["added_tokens"][0], "special": False}
    saved["added_tokens"] += [{**plain, "id": vocabulary.index(mark), "content": mark} for mark in marks]
    (folder / "tokenizer.json").write_text(json.dumps(saved), "utf-8")
    served, tokenizer = start(folder), AutoTokenizer.from_pretrained(folder)

    def complete(prompt, suffix, **fields):
        body = {"return_token_ids": True, **fields}
        reply = served.client.completions.create(
            model="m", prompt=prompt, suffix=suffix, temperature=0, max_tokens=6, extra_body=body
        )
        return reply.choices[0]

    choice = complete("def f():\n", "\n    return x")
    assert choice.prompt_token_ids == tokenizer.encode(
        "<|fim_prefix|>def f():\n<|fim_suffix|>\n    return x<|fim_middle|>"
    )
    assert served.ollama.generate("m", "def f():\n", "\n    return x", options=GREEDY).response == choice.text
    assert "insert" in served.ollama.show("m").capabilities
    assert [token_id for token_id in complete(marks[2], marks[3]).prompt_token_ids if token_id > 504] == [505, 506, 507]
    ended = complete("a", "b", logit_bias={"508": 100})
    assert (ended.text, ended.finish_reason) == ("", "stop")
