"""The smaller routes, and the server's options."""

import logging
import re

import jsonschema
import openai
import pytest
import requests
from fastapi.openapi.models import OpenAPI
from transformers import AutoTokenizer

from octavo.errors import ConfigurationError
from octavo.server.openai.tokenizing import describe_tokenizer
from octavo.server.serving.options import ServerOptions
from tests.support.app import answer_without_http, served_in_process
from tests.support.calls import HELLO, chat, complete, post, refused


def get(server, path, kind=object):
    return server.client.get(server.url + path, cast_to=kind)


def test_model_whose_id_has_a_slash(tiny):
    assert tiny.client.models.retrieve("org/tiny") == tiny.client.models.list().data[0]
    assert get(tiny, "/v1/models/org/tiny")["id"] == "org/tiny"
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        tiny.client.models.retrieve("org/other")


def test_tokenize_and_detokenize_agree_with_transformers(tiny):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny.folder), "Snow is 龘 " * 500
    ids = tokenizer.encode(text)
    assert post(tiny, "/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(tiny, "/detokenize", tokens=ids) == {"prompt": tokenizer.decode(ids)}
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert post(tiny, "/tokenize", messages=HELLO)["tokens"] == expected
    with refused("prompt"):
        post(tiny, "/tokenize")
    for token_id in (-1, 509):
        with refused("tokens"):
            post(tiny, "/detokenize", tokens=[token_id])


def test_tokenizer_info_needs_its_flag(tiny):
    with pytest.raises(openai.NotFoundError, match="--enable-tokenizer-info-endpoint"):
        get(tiny, "/tokenizer_info")
    with served_in_process(tiny.engine, enable_tokenizer_info_endpoint=True) as server:
        info = get(server, "/tokenizer_info")
    tokenizer = AutoTokenizer.from_pretrained(tiny.folder)
    assert info["tokenizer_class"] == type(tokenizer).__name__
    for name in ("bos_token", "eos_token", "model_max_length", "chat_template"):
        assert info[name] == getattr(tokenizer, name)


def test_tokenizer_info_has_added_tokens_as_text_and_no_paths(tiny, monkeypatch):
    token = {"content": "<s>", "special": True}
    settings = {"bos_token": token, "added_tokens_decoder": {"0": token}, "vocab_file": "/a", "name_or_path": "/b"}
    monkeypatch.setattr(tiny.engine.text_tokenizer, "settings", settings)
    monkeypatch.setattr(tiny.engine.chat_template, "sources", {})
    assert describe_tokenizer(tiny) == {
        "bos_token": "<s>",
        "added_tokens_decoder": {"0": "<s>"},
        "tokenizer_class": "PreTrainedTokenizerFast",
    }


def test_sagemaker_routes(tiny):
    assert get(tiny, "/ping", str) == tiny.client.post(f"{tiny.url}/ping", cast_to=str) == ""
    fields = {"temperature": 0, "max_tokens": 3}
    assert (
        post(tiny, "/invocations", prompt="a", **fields)["choices"]
        == complete(tiny, "a", **fields).to_dict()["choices"]
    )
    assert post(tiny, "/invocations", messages=HELLO, **fields)["choices"] == chat(tiny, **fields).to_dict()["choices"]
    with refused("top_p"):
        post(tiny, "/invocations", prompt="a", top_p="high")


def test_answer_needs_no_http(tiny):
    def ask(url="/v1/completions", **body):
        return answer_without_http(tiny.engine, url, body)

    status, body = ask(prompt="a", temperature=0, max_tokens=8)
    assert (status, body["choices"][0]["text"]) == (200, complete(tiny, "a").choices[0].text)
    refusals = [ask("/v1/other"), ask(), ask(prompt="a", stream=True), ask(prompt="a", model="other")]
    assert [(status, body["error"]["param"]) for status, body in refusals] == [
        (400, "url"),
        (400, "prompt"),
        (400, "stream"),
        (404, "model"),
    ]


def test_openapi_document_describes_the_real_bodies(tiny):
    assert "/openapi.json" in get(tiny, "/docs", str)
    document = get(tiny, "/openapi.json")
    OpenAPI.model_validate(document)
    route = document["paths"]["/v1/chat/completions"]["post"]
    assert set(route["responses"]) == {"200", "4XX", "5XX"}

    def validator(part):
        return jsonschema.Draft202012Validator({**document, **part["content"]["application/json"]["schema"]})

    assert validator(route["requestBody"]).is_valid({"messages": HELLO, "guided_regex": "a"})
    assert not validator(route["requestBody"]).is_valid({"messages": HELLO, "guided_regex": 1})
    with refused("guided_regex") as caught:
        chat(tiny, guided_regex=1)
    validator(route["responses"]["4XX"]).validate(caught.value.response.json())


def test_options_shape_prompts_and_replies(tiny):
    template = (
        "{{ tone }}|{{ reasoning_effort }}|{{ enable_thinking }}|{{ documents[0].text }}|{{ messages[0].content }}"
    )
    options = {
        "trust_request_chat_template": True,
        "default_chat_template_kwargs": {"tone": "dry"},
        "response_role": "bot",
        "enable_prompt_tokens_details": False,
        "enable_auto_tool_choice": False,
        "return_tokens_as_token_ids": True,
    }
    fields = {"chat_template": template, "documents": [{"text": "A fact"}], "max_tokens": 1, "return_token_ids": True}
    with served_in_process(tiny.engine, **options) as server:
        reply = chat(server, reasoning_effort="low", logprobs=True, **fields)
        other = chat(server, reasoning_effort="none", chat_template_kwargs={"tone": "warm"}, **fields)
        with refused("tool_choice"):
            chat(server, tools=[{"type": "function", "function": {"name": "f"}}])
    assert tiny.engine.text_tokenizer.decode(reply.prompt_token_ids) == "dry|low|True|A fact|Hello"
    assert tiny.engine.text_tokenizer.decode(other.prompt_token_ids) == "warm|none|False|A fact|Hello"
    assert (reply.choices[0].message.role, reply.usage.prompt_tokens_details) == ("bot", None)
    assert reply.choices[0].logprobs.content[0].token.startswith("token_id:")
    with pytest.raises(ConfigurationError, match="hermes"):
        ServerOptions(tool_call_parser="herms")


def test_request_ids_may_repeat_and_stay_text_in_the_log(tiny, caplog):
    forged = "a\nforged\x1b[2J\u2028%s"
    caplog.set_level(logging.DEBUG, "octavo")
    complete(tiny)
    assert not [record for record in caplog.records if record.name == "octavo"]
    with served_in_process(tiny.engine, enable_log_requests=True) as server:
        body = {"request_id": forged, "ignore_eos": True}
        with server.client.completions.create(model="", prompt="a", max_tokens=2000, stream=True, extra_body=body):
            assert complete(server, forged, request_id=forged, stop=forged).id == f"cmpl-{forged}"
        headers = {"X-Request-Id": "mine"}
        reply = server.client.chat.completions.create(model="", messages=HELLO, max_tokens=1, extra_headers=headers)
    assert reply.id == "chatcmpl-mine"
    lines = [record.getMessage() for record in caplog.records if record.name == "octavo"]
    assert all(line.isprintable() for line in lines)
    assert any(re.match(rf"request {re.escape(repr(forged))}: \d+ prompt tokens.*'stop'", line) for line in lines)
    assert f"request {forged!r}: prompt {forged!r}" in lines


def test_a_balancer_may_probe_with_head(tiny):
    assert requests.head(f"{tiny.url}/health", timeout=60).status_code == 200
