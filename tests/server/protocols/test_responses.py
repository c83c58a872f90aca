import json
from itertools import groupby
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from octavo.errors import GenerationError
from octavo.server.openai.responses_body import ResponsesBody

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
SCHEMA = {
    "type": "object",
    "properties": {"level": {"enum": [3, 7]}},
    "required": ["level"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "name": "set_volume", "description": "Louder.", "parameters": SCHEMA, "strict": False},
    {"type": "function", "name": "get_time", "parameters": None, "strict": False},
]
CALLS = (
    '<think>Both.</think>On it.<tool_call>{"name": "set_volume", "arguments": {"level": 7}}</tool_call>\n'
    '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>\n'
)


def create(served, **fields):
    reply = served.openai.responses.with_raw_response.create(model="tiny", **fields)
    return Response.model_validate_json(reply.text, strict=True)


def stream(served, **fields):
    events = served.events(PATH, fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event, strict=True) for event in events]


def without_ids(response):
    fields = {"type", "status", "content", "name", "arguments"}
    return [item.model_dump(include=fields) for item in response.output]


def test_sampled_text_equals_the_chat_routes(served):
    settings = {"temperature": 0.9, "top_p": 0.8, "extra_body": {"seed": 5, "top_k": 40}}
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, {"role": "user", "content": "Hello " * 20}]
    chat = served.openai.chat.completions.create(model="tiny", messages=messages, max_tokens=12, **settings)
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello " * 20}]},
    ]
    response = create(served, instructions="Be brief.", input=items, max_output_tokens=12, **settings)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[0].status == "incomplete"
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert usage.total_tokens == chat.usage.total_tokens
    assert 0 < usage.input_tokens_details.cached_tokens < usage.input_tokens
    assert stream(served, input="Hi", max_output_tokens=1)[-1].type == "response.incomplete"


def test_stream_has_openais_sequence_and_joins_to_the_whole(served):
    served.script = CALLS
    events = stream(served, input="Hi", tools=TOOLS)
    text = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [[step.format(kind) for step in text] for kind in ("reasoning_text", "output_text")] + [call, call]
    steps = [step for item in items for step in ("output_item.added", *item, "output_item.done")]
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]
    assert kinds == ["created", "in_progress", *steps, "completed"]
    final = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in final.output]
    assert joined[:2] == ["Both.", "On it."]
    assert [json.loads(arguments) for arguments in joined[2:]] == [{"level": 7}, {}]
    assert without_ids(final) == without_ids(create(served, input="Hi", tools=TOOLS))
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens


def test_tool_round_trip_through_the_stream_helper(served):
    served.script = CALLS
    history = [{"role": "user", "content": "Hi"}]
    with served.openai.responses.stream(model="tiny", input=history, tools=TOOLS) as events:
        snapshots = [event.snapshot for event in events if event.type == "response.output_text.delta"]
        output = events.get_final_response().output
    assert snapshots[-1] == "On it."
    first, second = (item.call_id for item in output[2:])
    history += [
        *output,
        {"type": "function_call_output", "call_id": first, "output": "done"},
        {"type": "function_call_output", "call_id": second, "output": [{"type": "input_text", "text": "noon"}]},
    ]
    served.script = "It is 龘."
    assert create(served, input=history, tools=TOOLS).output_text == "It is 龘."
    assert '"description": "Louder."' in served.prompt
    said = CALLS.replace("\n", "")
    assert served.prompt.endswith(
        f"[assistant]{said}<|im_end|>[tool {first}]done<|im_end|>[tool {second}]noon<|im_end|>[assistant]"
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "set_volume"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "set_volume"}]},
    ],
)
def test_tool_choice_binds_a_random_model(served, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = create(served, input="Hi", max_output_tokens=300, temperature=0, **fields).output
    assert call.name == "set_volume"
    assert json.loads(call.arguments) in ({"level": 3}, {"level": 7})


def test_parse_binds_a_random_model(served):
    class Verdict(BaseModel):
        colour: Literal["red", "blue"]
        is_sure: bool

    fields = {"input": "Hi", "max_output_tokens": 300, "temperature": 0, "reasoning": {"effort": "none"}}
    assert isinstance(served.openai.responses.parse(model="tiny", text_format=Verdict, **fields).output_parsed, Verdict)


def test_effort_reaches_the_template(served):
    create(served, input="Hi", max_output_tokens=1, reasoning={"effort": "high", "summary": "auto"})
    assert served.prompt.endswith("[assistant high]")
    create(served, input="Hi", max_output_tokens=1, reasoning={"effort": "none"})
    assert served.prompt.endswith("<think></think>")


@pytest.mark.parametrize("text", ["", " \n", "  a "])
def test_blank_text_is_kept(served, text):
    served.script = text
    fields = {"input": "Hi", "reasoning": {"effort": "none"}}
    chat = served.openai.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "Hi"}], reasoning_effort="none"
    )
    for response in (create(served, **fields), stream(served, **fields)[-1].response):
        assert response.output[0].content[0].text == (chat.choices[0].message.content or "")


def test_what_agents_send_is_accepted_without_a_warning(served, caplog):
    served.script = "Yes"
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "user": "u"}
    unset = {"previous_response_id": None, "background": False, "truncation": "disabled", "top_logprobs": 0}
    response = create(served, input="Hi", metadata={"a": "b"}, text={"verbosity": "low"}, **fields, **unset)
    assert (response.output_text, response.metadata, response.store) == ("Yes", {"a": "b"}, False)
    assert "does not know" not in caplog.text
    create(served, input="Hi", extra_body={"top_a": 1})
    assert "'top_a'" in caplog.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "n"),
        ({"guided_regex": "a", "text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"tools": [{"type": "fucntion"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"input": []}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "string", "pattern": "(a"}}}}, "text.format"),
    ],
)
def test_refusal_names_the_field(served, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.openai.responses.create(model="tiny", input="Hi", stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_failure_ends_the_stream(served):
    served.script, served.failure = "Some words", GenerationError("NaN logits")
    *_, failed, error = stream(served, input="Hi")
    assert (failed.response.status, failed.response.error.message) == ("failed", "NaN logits")
    assert error.type == "error"
    with pytest.raises(openai.APIError, match="NaN logits"):
        list(served.openai.responses.create(model="tiny", input="Hi", stream=True))


def test_images_become_chat_parts():
    content = [{"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "low"}]
    (message,) = ResponsesBody(input=[{"role": "user", "content": content}]).to_call().messages
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}}
    ]
