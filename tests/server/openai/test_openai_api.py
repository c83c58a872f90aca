"""A real model behind a real server, driven by the official client."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

import octavo
from tests.support import calls

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1 2 3 4"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


def complete(server, prompt=COUNTING, **fields):
    return calls.complete(server, prompt, **fields)


def chat(server, messages=QUESTION, **fields):
    return calls.chat(server, messages, **fields)


def send(server, method, path, body=None, content_type="application/json"):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    try:
        connection.request(method, path, body, {"Content-Type": content_type})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


@pytest.mark.slow
def test_basic_routes(server, smollm2):
    models = server.client.models.list().data
    assert [(model.id, model.root, model.max_model_len) for model in models] == [
        ("smol", smollm2, 128),
        ("alias", smollm2, 128),
    ]
    assert server.client.completions.create(model="alias", prompt="a", max_tokens=1).model == "smol"
    assert send(server, "GET", "/health") == (200, "")
    assert json.loads(send(server, "GET", "/version")[1]) == {"version": octavo.__version__}


def test_chat_answers_from_the_prompt_that_transformers_makes(server, tokenizer):
    reply = chat(server, return_token_ids=True)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (reply.object, choice.message.role, choice.finish_reason) == (
        "chat.completion",
        "assistant",
        "stop",
    )
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert reply.prompt_token_ids == expected
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected), len(choice.token_ids))
    assert usage.total_tokens == len(expected) + len(choice.token_ids)


def test_streamed_choices_equal_the_unstreamed_ones(server):
    fields = {"n": 3, "temperature": 1.5, "seed": 11, "max_completion_tokens": 6}
    fields |= {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    for choice in whole.choices:
        opening, *parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert opening.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [token_id for part in parts for token_id in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_stream_is_server_sent_events_with_one_end(server):
    body = {"prompt": COUNTING, "stream": True, "n": 2, "max_tokens": 3, "ignore_eos": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    *events, done, rest = send(server, "POST", "/v1/completions", json.dumps(body))[1].split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    counts = [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts)
    assert counts[-1] == 6


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": " 7 8 9"}, " 5 6", " 7 8 9"),
        ({"stop": [" 7 8 9"], "include_stop_str_in_output": True}, " 5 6 7 8 9", " 7 8 9"),
        ({"stop": [" 6 8"]}, " 5 6 7 8 9", None),
        ({"stop": [" 9 10"]}, " 5 6 7 8 9", None),
    ],
)
@pytest.mark.slow
def test_stop_strings_never_leak(server, fields, text, stop_reason):
    (choice,) = complete(server, max_tokens=10, **fields).choices
    assert (choice.text, choice.stop_reason) == (text, stop_reason)
    assert choice.finish_reason == ("stop" if stop_reason else "length")
    chunks = complete(server, max_tokens=10, stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_characters_that_span_tokens_arrive_whole(server):
    chunks = complete(server, "龘🦜" * 6, max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "龘🦜"


def test_chat_logprobs_hold_exact_bytes(server):
    messages = [*QUESTION, {"role": "assistant", "content": "龘" * 8}]
    fields = {"continue_final_message": True, "max_tokens": 3, "logprobs": True, "top_logprobs": 3}
    (choice,) = chat(server, messages, **fields).choices
    assert choice.message.content == "龘"
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == "龘".encode()
    for entry in choice.logprobs.content:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, top[0])


def test_completion_logprobs(server):
    logprobs = complete(server, max_tokens=3, logprobs=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" ", "5", " "], [0, 1, 2])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    chunks = complete(server, max_tokens=3, logprobs=2, stream=True)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == [0, 1, 2]


def test_lists_of_prompts_number_their_choices_in_order(server, tokenizer):
    prompts = [COUNTING, "a b c d"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    first, second = (complete(server, prompt, max_tokens=2).choices[0].text for prompt in ids)
    assert first != second
    for form in (prompts, ids):
        reply = complete(server, form, max_tokens=2, n=2, temperature=1, top_k=1, return_token_ids=True)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate([first, first, second, second]))
        assert [choice.prompt_token_ids for choice in reply.choices] == [ids[0], ids[0], ids[1], ids[1]]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids[0] + ids[1]), 8)


def test_cached_tokens_are_counted(server):
    counts = [
        complete(server, list(range(3000, 3040)), max_tokens=1).usage.prompt_tokens_details.cached_tokens
        for _ in range(2)
    ]
    assert counts == [0, 32]


@pytest.mark.parametrize("stream", [False, True])
def test_context_limit(server, stream):
    assert complete(server, [500] * 127, max_tokens=1, stream=stream)
    for length, max_tokens in [(128, 1), (129, 1), (5000, 1), (100, 29)]:
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is 128 .* {length} "):
            complete(server, [500] * length, max_tokens=max_tokens, stream=stream)


def test_default_length_is_16_and_is_cut_to_the_context(server):
    for length, made in [(4, 16), (125, 3)]:
        reply = server.client.completions.create(model="smol", prompt=[500] * length, extra_body={"ignore_eos": True})
        assert reply.usage.completion_tokens == made


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (complete, {"prompt": ""}, "prompt"),
        (complete, {"prompt": []}, "prompt"),
        (complete, {"prompt": [[]]}, "prompt"),
        (complete, {"prompt": [49152]}, "prompt"),
        (complete, {"prompt": [-1]}, "prompt"),
        (complete, {"prompt": [1, "a"]}, "prompt"),
        (complete, {"prompt": ["fine", ""]}, "prompt"),
        (complete, {"stop_token_ids": [49152], "min_tokens": 2}, "stop_token_ids"),
        (complete, {"temperature": "hot"}, "temperature"),
        (complete, {"top_p": 0}, "top_p"),
        (complete, {"max_tokens": 0}, "max_tokens"),
        (complete, {"stop": [""]}, "stop"),
        (complete, {"logprobs": 21}, "logprobs"),
        (complete, {"logprobs": 21, "echo": True}, "logprobs"),
        (complete, {"prompt_logprobs": 21}, "prompt_logprobs"),
        (complete, {"use_beam_search": True}, "use_beam_search"),
        (complete, {"logits_processors": ["os.system"]}, "logits_processors"),
        (complete, {"tools": [WEATHER]}, "tools"),
        (complete, {"priority": 1}, "priority"),
        (complete, {"cache_salt": ""}, "cache_salt"),
        (complete, {"best_of": 1, "n": 2, "temperature": 1}, "best_of"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"role": "user", "content": "a " * 200}]}, "messages"),
        (
            chat,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        (chat, {"max_completion_tokens": 128}, "max_completion_tokens"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (chat, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (chat, {"chat_template": "{{ messages }}"}, "chat_template"),
        (chat, {"documents": [{"text": "unread"}]}, "documents"),
    ],
)
def test_bad_request_names_its_field(server, route, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        route(server, stream=stream, **fields)
    assert (caught.value.body["param"], caught.value.body["code"]) == (param, 400)


BAD_BODIES = [
    (b'{"prompt": ', 400, "not valid JSON"),
    (b"[]", 400, "JSON object"),
    (b"", 400, "JSON object"),
    (b"\xff\xfe\xfd", 400, "body"),
    (b"[" * 100_000, 400, "body"),
    (b"{}", 400, "`prompt`"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    (b'{"prompt": "\\ud83e"}', 400, "surrogate"),
    (b'{"prompt": "a", "stream_options": {}}', 400, "stream_options"),
    (b'{"prompt": "a", "model": "other\\ud83e"}', 404, "smol, alias"),
]


def test_bad_bodies_get_an_error_body_and_disturb_no_other_request(server):
    expected = complete(server, max_tokens=20).choices[0].text
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(complete, server, max_tokens=20)
        for body, status, words in BAD_BODIES:
            reply = send(server, "POST", "/v1/completions", body)
            error = json.loads(reply[1])["error"]
            assert (reply[0], error["code"]) == (status, status), error
            assert words in error["message"]
        assert beside.result().choices[0].text == expected
    assert "Content-Type" in send(server, "POST", "/v1/completions", b'{"prompt": "a"}', "text/plain")[1]
    for path, status in [("/v1/nothing", 404), ("/v1/completions", 405)]:
        assert json.loads(send(server, "GET", path)[1])["error"]["code"] == status


def test_fields_that_ask_for_nothing_pass_and_unknown_ones_are_logged(server):
    neutral = {"echo": False, "logit_bias": {}, "best_of": 1, "tools": None, "top_p": None, "user": "u"}
    assert complete(server, max_tokens=2, **neutral, **{"temprature\nforged": 1}).choices[0].text == " 5"
    assert server.wait_for_log("field (.*), which")[1] == r"'temprature\nforged'"
    complete(server, max_tokens=1, temprature=1)
    assert server.wait_for_log("'temprature', which .* Did you mean (.*)")[1] == "temperature?"


def test_parse_returns_the_pydantic_model(server):
    class Capital(pydantic.BaseModel):
        city: Literal["Berlin", "Paris", "Rome"]
        is_large: bool

    reply = server.client.chat.completions.parse(
        model="smol", messages=QUESTION, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed.city == "Paris"


def test_forced_characters_that_span_tokens_arrive_whole(server):
    fields = {"structured_outputs": {"choice": ["龘🦜鬱"]}, "max_tokens": 20}
    pieces = [chunk.choices[0].text for chunk in complete(server, stream=True, **fields)]
    assert [piece for piece in pieces if piece] == ["龘", "🦜", "鬱"]
    whole = complete(server, **fields)
    assert whole.choices[0].text == "龘🦜鬱"
    assert whole.usage.completion_tokens > 4
