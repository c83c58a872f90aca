from itertools import groupby
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from octavo.errors import GenerationError
from octavo.server.anthropic.messages_body import MessagesBody

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
HI = [{"role": "user", "content": "Hi"}]
BASE = {"model": "tiny", "max_tokens": 300, "messages": HI}
SCHEMA = {
    "type": "object",
    "properties": {"level": {"enum": [3, 7]}},
    "required": ["level"],
    "additionalProperties": False,
}
TOOLS = [{"name": "set_volume", "input_schema": SCHEMA}, {"name": "get_time", "input_schema": {"type": "object"}}]
CALLS = (
    '<think>Both.</think>On it.<tool_call>{"name": "set_volume", "arguments": {"level": 7}}</tool_call>\n'
    '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>\n'
)
GREEDY = {"thinking": {"type": "disabled"}, "extra_body": {"temperature": 0}}


def gist(message):
    blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def create(served, **fields):
    """The whole message, which the client's stream helper must arrive at as well."""
    with served.anthropic.messages.stream(**{**BASE, **fields}) as stream:
        streamed = stream.get_final_message()
    status, text = served.fetch(PATH, {**BASE, **fields.pop("extra_body", {}), **fields})
    assert status == 200, text
    message = Message.model_validate_json(text, strict=True)
    assert gist(streamed) == gist(message)
    assert streamed.usage.output_tokens == message.usage.output_tokens
    return message


def test_sampled_text_and_counts_equal_the_chat_routes(served):
    settings = {"max_tokens": 12, "extra_body": {"temperature": 0.9, "top_p": 0.8, "top_k": 40, "seed": 5}}
    messages = [{"role": "user", "content": "Hello " * 20}]
    system = [{"role": "system", "content": "Be brief."}]
    chat = served.openai.chat.completions.create(model="tiny", messages=system + messages, **settings)
    message = create(served, system="Be brief.", messages=messages, **settings)
    assert gist(message) == ([{"type": "text", "text": chat.choices[0].message.content}], "max_tokens", None)
    usage = message.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
    assert usage.output_tokens == 12


def test_count_is_the_length_of_the_prompt(served):
    fields = {"model": "tiny", "messages": HI, "system": "Be brief.", "tools": TOOLS}
    served.anthropic.messages.create(max_tokens=1, **fields)
    assert served.anthropic.messages.count_tokens(**fields).input_tokens == len(served.request.prompt_token_ids)
    too_long = [{"role": "user", "content": "龘" * 20_000}]
    assert served.anthropic.messages.count_tokens(model="tiny", messages=too_long).input_tokens > 60_000


def test_stream_has_anthropics_sequence(served):
    served.script = CALLS
    events = [EVENT.validate_python(event, strict=True) for event in served.events(PATH, {**BASE, "tools": TOOLS})]
    steps = (
        (event.delta.type if event.type == "content_block_delta" else event.type, getattr(event, "index", None))
        for event in events
    )
    blocks = [("thinking_delta", "signature_delta"), ("text_delta",), ("input_json_delta",), ("input_json_delta",)]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *(
            (kind, index)
            for index, kinds in enumerate(blocks)
            for kind in ("content_block_start", *kinds, "content_block_stop")
        ),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert (events[0].message.content, events[0].message.stop_reason) == ([], None)


def test_tool_round_trip(served):
    served.script = CALLS
    message = create(served, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    blocks = [
        {"type": "thinking", "thinking": "Both."},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "name": "set_volume", "input": {"level": 7}},
        {"type": "tool_use", "name": "get_time", "input": {}},
    ]
    assert gist(message) == (blocks, "tool_use", None)
    first, second = (block.id for block in message.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first},
        {"type": "tool_result", "tool_use_id": second, "content": "no clock", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    history = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    served.script = "No 龘."
    reply = served.anthropic.messages.create(**{**BASE, "messages": history}, tools=TOOLS)
    assert gist(reply) == ([{"type": "text", "text": "No 龘."}], "end_turn", None)
    said = CALLS.replace("\n", "")
    assert served.prompt.endswith(
        f"[assistant]{said}<|im_end|>[tool {first}]<|im_end|>[tool {second}]Error:\nno clock<|im_end|>"
        "[user]Well?<|im_end|>[assistant]"
    )


def test_call_that_is_cut_short_says_so(served):
    start = '<tool_call>{"name": "set_volume", "arguments": {"level": 7, "why": "lou'
    served.script = start + "d" * 50
    length = len(served.engine.text_tokenizer.encode(start, add_special_tokens=False))
    assert create(served, tools=TOOLS, max_tokens=length).stop_reason == "max_tokens"


@pytest.mark.parametrize("arguments", ["{level: 7}", '{"level": 7', '{"level": "lou', '{"level": 1e999}'])
def test_broken_arguments_do_not_pass_for_good_ones(served, arguments):
    served.script = '<tool_call>{"name": "set_volume", "arguments": ' + arguments
    (call,) = create(served, tools=TOOLS).content
    assert call.input == {"INVALID_JSON": arguments}


def test_only_the_billing_line_of_a_system_text_is_dropped(served):
    create(served, max_tokens=1, system="x-anthropic-billing-header: cc_version=1;\nBe brief.", **GREEDY)
    assert served.prompt.startswith("[system]Be brief.<|im_end|>")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "set_volume"}])
def test_tool_choice_binds_a_random_model(served, choice):
    message = create(served, tools=TOOLS[:1], tool_choice={**choice, "disable_parallel_tool_use": True}, **GREEDY)
    (call,) = message.content
    assert (call.name, message.stop_reason) == ("set_volume", "tool_use")
    assert call.input in ({"level": 3}, {"level": 7})


def test_parse_binds_a_random_model(served):
    class Verdict(BaseModel):
        is_sure: bool
        colour: Literal["red", "blue"]

    assert isinstance(served.anthropic.messages.parse(**BASE, output_format=Verdict, **GREEDY).parsed_output, Verdict)


def test_stop_sequence(served):
    served.script = "one two three"
    assert gist(create(served, stop_sequences=["o t"])) == (
        [{"type": "text", "text": "one tw"}],
        "stop_sequence",
        "o t",
    )


def test_prefill_is_continued(served):
    served.script = " blue"
    message = create(served, messages=[*HI, {"role": "assistant", "content": "The sky is"}])
    assert served.prompt == "[user]Hi<|im_end|>[assistant]The sky is"
    assert message.content[0].text == " blue"


def test_thinking_can_be_off_or_hidden(served):
    served.script = "<think>Hm.</think>Yes"
    message = create(served, thinking={"type": "adaptive", "display": "omitted"}, output_config={"effort": "low"})
    assert gist(message)[0] == [{"type": "thinking", "thinking": ""}, {"type": "text", "text": "Yes"}]
    assert served.prompt.endswith("[assistant low]")
    create(served, thinking={"type": "disabled"})
    assert served.prompt.endswith("[assistant]<think></think>")


def test_what_agents_send_is_accepted_without_a_warning(served, caplog):
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    served.anthropic.beta.messages.create(
        **{**BASE, "max_tokens": 1, "messages": [{"role": "user", "content": [{**cached, "text": "Hi"}]}]},
        system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1"}, {**cached, "text": "Be brief."}],
        metadata={"user_id": "u"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert served.prompt == "[system]Be brief.<|im_end|>[user]Hi<|im_end|>[assistant]"
    assert "does not know" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"container": "c"}, "container"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "container_upload"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"stop_sequences": [""]}, "stop_sequences"),
    ],
)
def test_refusal_names_the_field(served, fields, name):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        served.anthropic.messages.create(**BASE, stream=True, extra_body=fields)
    error = ErrorResponse.model_validate(refusal.value.body, strict=True).error
    assert error.type == "invalid_request_error"
    assert name in error.message


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        (PATH, "{", 400, "invalid_request_error"),
        (PATH, None, 405, "invalid_request_error"),
        (f"{PATH}/batches", {}, 404, "not_found_error"),
        (f"{PATH}/count_tokens", {"model": "other", "messages": HI}, 404, "not_found_error"),
    ],
)
def test_other_errors_have_anthropics_shape(served, path, body, status, kind):
    found, text = served.fetch(path, body)
    assert (found, ErrorResponse.model_validate_json(text, strict=True).error.type) == (status, kind)


@pytest.mark.parametrize(("error", "words"), [(GenerationError("NaN"), "NaN"), (KeyError("private"), "Its log")])
def test_failure_while_running_reaches_the_client(served, error, words):
    served.script, served.failure = "Some words", error
    with pytest.raises(anthropic.InternalServerError, match=words) as whole:
        served.anthropic.messages.create(**BASE)
    with pytest.raises(anthropic.APIStatusError, match=words) as streamed:
        list(served.anthropic.messages.create(**BASE, stream=True))
    assert whole.value.body == streamed.value.body
    assert ErrorResponse.model_validate(whole.value.body).error.type == "api_error"


def test_images_become_chat_parts():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    (message,) = MessagesBody(max_tokens=1, messages=[{"role": "user", "content": [image]}]).to_call().messages
    assert message["content"] == [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
