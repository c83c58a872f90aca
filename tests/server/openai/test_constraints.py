"""A constraint is enforced or refused, in each of its spellings. The tiny model would obey none by itself."""

import json
import re

import jsonschema
import pytest

from tests.support.calls import chat, complete, post, refused

COLOUR = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/colour"}},
    "required": ["colour"],
    "additionalProperties": False,
    "$defs": {"colour": {"enum": ["red", "green"]}},
}
BROKEN = {"type": "string", "pattern": "^(ab$"}
TOOL = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def texts(tiny, **fields):
    fields = {"max_tokens": 200, **fields}
    whole, completed = chat(tiny, **fields).choices[0], complete(tiny, **fields).choices[0]
    assert whole.finish_reason == completed.finish_reason == "stop"
    streamed = "".join(chunk.choices[0].delta.content for chunk in chat(tiny, stream=True, **fields))
    assert streamed == whole.message.content
    return streamed, completed.text


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": schema_format(COLOUR)},
        {"structured_outputs": {"json": COLOUR, "regex": None}},
        {"guided_json": COLOUR, "guided_decoding_backend": "outlines"},
        {"guided_json": {"name": "answer", "strict": True, "schema": COLOUR}},
        {"structured_outputs": {"json": schema_format(COLOUR)}},
        {"response_format": schema_format({"name": "answer", "schema": COLOUR})},
        {"guided_json": json.dumps(COLOUR), "response_format": {"type": "text"}},
    ],
)
def test_schema_is_enforced(tiny, fields):
    for text in texts(tiny, **fields):
        jsonschema.validate(json.loads(text), COLOUR)


@pytest.mark.parametrize(
    ("kind", "value"),
    [("regex", "(yes|no)!"), ("choice", ["yes!", "no!"]), ("grammar", 'root ::= ("yes" | "no") "!"')],
)
def test_other_kinds_are_enforced_under_both_names(tiny, kind, value):
    assert {*texts(tiny, structured_outputs={kind: value}), *texts(tiny, **{f"guided_{kind}": value})} <= {
        "yes!",
        "no!",
    }


def test_json_object(tiny):
    closing = {tiny.engine.text_tokenizer.backend.token_to_id("}"): 100}
    for text in texts(tiny, response_format={"type": "json_object"}, logit_bias=closing):
        assert isinstance(json.loads(text), dict)


def test_a_plain_object_is_closed_unless_the_request_says_otherwise(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    fields = {"guided_json": schema, "logit_bias": {tiny.engine.text_tokenizer.backend.token_to_id(","): 100}}
    for text in texts(tiny, **fields):
        assert list(json.loads(text)) == ["ok"]
    options = {"disable_additional_properties": False, "disable_any_whitespace": True}
    text = complete(tiny, max_tokens=20, structured_outputs=options, **fields).choices[0].text
    assert re.match(r'\{"ok":(true|false),"', text)
    form = {"type": "json_schema", "name": "answer", "schema": fields.pop("guided_json")}
    body = {"input": "Hi", "temperature": 0, "max_output_tokens": 150, "text": {"format": form}, **fields}
    reply = post(tiny, "/v1/responses", structured_outputs={"disable_additional_properties": False}, **body)
    assert "," in reply["output"][0]["content"][0]["text"]
    assert complete(tiny, structured_outputs=dict.fromkeys(options, False)).choices[0].text


def test_whitespace_is_bounded_and_options_join_any_spelling(tiny):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (newline,) = tiny.engine.text_tokenizer.encode("\n", add_special_tokens=False)
    fields = {"response_format": schema_format(schema | {"additionalProperties": False}), "logit_bias": {newline: 100}}
    for text in texts(tiny, **fields):
        assert isinstance(json.loads(text)["ok"], bool)
    for text in texts(tiny, structured_outputs={"disable_any_whitespace": True}, **fields):
        assert "\n" not in text
    for text in texts(tiny, guided_whitespace_pattern="\n", **fields):
        assert re.fullmatch(r'\{\n"ok"\n:\n(true|false)\n\}\n?', text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"response_format": schema_format(BROKEN)}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": COLOUR}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": COLOUR}}, "response_format"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"guided_json": BROKEN}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"colour": "red"}}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"guided_jsno": COLOUR}, "guided_jsno"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"structured_outputs": {"json": BROKEN}}, "structured_outputs"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"guided_regex": "a", "tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_refusal_names_the_field_that_the_client_used(tiny, fields, field, stream):
    with refused(field) as caught:
        chat(tiny, stream=stream, max_tokens=1, **fields)
    message = caught.value.body["message"]
    assert field in message
    assert "structured_outputs" not in message or field == "structured_outputs" or "cannot enforce" in message
