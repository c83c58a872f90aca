"""A forced call is in the model's own format. Whatever its grammar admits must be read as arguments that fit."""

import datetime
import json
import random

import jsonschema
import numpy as np
import pytest

from benchmarks.tool_calls import TOOLS, Model, read, vocabularies
from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.reply_plan import NamedTool
from octavo.text.tokenizer.literals import ChatPrompt
from tests.support.call_templates import TEMPLATES
from tests.text.parsers.test_model_formats import ANALYSIS, LOOK, TO_LOOK, call, model
from tests.text.test_reply_plan import source, tool

SHORT = {"type": "string", "maxLength": 3}
ORDER = {
    "type": "object",
    "properties": {
        "size": {"type": "integer", "minimum": 3, "maximum": 12},
        "code": {"type": "string", "pattern": r"^[a-c]{2}\d$|^x/$"},
        "day": {"type": "string", "format": "date", "pattern": "^2024"},
        "note": {"anyOf": [{**SHORT, "minLength": 2}, {"type": "null"}]},
        "kind": {"enum": ["a b", "it's", 1.5, True, [1, "c"], {"d": None}]},
        "tree": {"$ref": "#/$defs/tree"},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "minItems": 2, "maxItems": 2},
        "both": {"allOf": [{"type": "integer", "minimum": 0}, {"minimum": 5, "maximum": 6}]},
    },
    "required": ["code", "size"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"name": SHORT, "more": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
            "required": ["name"],
            "additionalProperties": False,
        }
    },
}


def admitted(form, replies, tools=TOOLS, choice="required", kind="tokens", prompt="", **options):
    words, plan = vocabularies()[kind], model(form, kind).choice.plan(prompt, tools, choice, **options)
    grammar = words.compiler.compile(plan.structured_outputs, plan.reasoning)
    return [words.admits(grammar, ChatPrompt(reply)) for reply in replies]


def sample(grammar, words, numbers):
    """Prefers the bytes that close something, so that a reply ends."""
    grammar, token_ids = grammar.copy(), []
    while words.end_id not in token_ids[-1:]:
        allowed = np.flatnonzero(np.unpackbits(grammar.allowed_bits().view(np.uint8), bitorder="little")).tolist()
        pieces = [words.tokenizer.token_bytes(token_id) for token_id in allowed]
        # A closing tag followed by a letter would be a part of a string, which would then have to end again.
        weights = [
            1000 if piece[:1] in b"<\n,}" else 30 if piece.isascii() and not piece.isspace() else 1 for piece in pieces
        ]
        token_ids += numbers.choices(allowed, weights)
        grammar.accept(token_ids[-1])
    return b"".join(map(words.tokenizer.token_bytes, token_ids[:-1])).decode()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "tokens"])
@pytest.mark.parametrize("form", ["qwen3_coder", "glm45", "deepseek_v4", "gemma4", "lfm2"])
def test_whatever_the_masks_allow_fits_the_schema(form, kind):
    words, numbers, keys = vocabularies()[kind], random.Random(0), set()
    plan = model(form, kind).choice.plan("</think>", [tool("order", ORDER)], NamedTool("order"))
    grammar = words.compiler.compile(plan.structured_outputs)
    for _ in range(12):
        text = sample(grammar, words, numbers)
        _, content, ((name, arguments),) = read(plan, [text])
        values = json.loads(arguments)
        jsonschema.validate(values, ORDER)
        datetime.date.fromisoformat(values.get("day", "2024-01-01"))
        assert (content, name) == ("", "order") and "arguments" not in text
        keys |= values.keys()
    assert keys == ORDER["properties"].keys()


def test_keys_come_once_in_any_order():
    def parameters(*keys):
        values = {"size": 3, "code": "x/", "other": 1}
        return call("".join(f"<parameter={key}>\n{values[key]}\n</parameter>\n" for key in keys))

    orders = [("size", "code"), ("code", "size"), ("code",), ("code", "size", "size"), ("code", "size", "other")]
    replies = [parameters(*keys) for keys in orders]
    assert admitted("qwen3_coder", replies, [tool("look_up", ORDER)]) == [True, True, False, False, False]
    is_open = [tool("look_up", ORDER | {"additionalProperties": {"type": "integer"}})]
    assert admitted("qwen3_coder", replies, is_open) == [True, True, False, False, True]


def passes(form, schema, value):
    """Whether the model's own call is admitted."""
    reply = model(form).turn("", "", [("look_up", json.dumps({"a": value}))])[1]
    plan = model(form).choice.plan("</think>", [tool("look_up", {"properties": {"a": schema}})], "required")
    words = vocabularies()["tokens"]
    return words.admits(words.compiler.compile(plan.structured_outputs), reply)


@pytest.mark.parametrize("form", ["qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "maxLength": 5000}, 'a\n</parameter>b <|"|>c'),
        ({"type": "string", "maxLength": 0}, ""),
        ({"type": "array", "items": {"type": "string", "minLength": 1}}, ["a\n\\b\"'"]),
        ({"type": "array", "items": {"type": "string", "maxLength": 5000, "pattern": "a"}}, ["a b"]),
        ({"type": "string", "format": "uri"}, "https://[::1]/a?b=c+d"),
        ({"enum": [*range(2100), *map("a{}".format, range(2100))]}, "a7"),
        ({"enum": ["a\x7f", "b"]}, "b"),
    ],
)
def test_what_fits_the_schema_is_admitted(form, schema, value):
    assert passes(form, schema, value)


def test_nothing_is_admitted_that_would_be_read_as_another_parameter():
    schema = {"properties": {"a": {"type": "array"}}, "additionalProperties": True}
    pairs = [("a", '["</parameter>b"]'), ("a", '["</parameter><parameter=b>"]'), ("a b", "c"), ("a ", "c")]
    replies = [call(f"<parameter={key}>\n{value}\n</parameter>\n") for key, value in pairs]
    assert admitted("qwen3_coder", replies, [tool("look_up", schema)], kind="text") == [True, False, True, False]


@pytest.mark.parametrize(
    ("form", "schema"),
    [
        ("qwen3_coder", {"enum": ["</parameter></function>"]}),
        ("qwen3_coder", {"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 3}]}),
        ("gemma4", {"enum": ['<|"|>,']}),
        ("gemma4", {"enum": ["a", "bb"], "maxLength": 1}),
        ("lfm2", {"type": "string", "pattern": r"^C:\\"}),
    ],
)
def test_a_value_that_the_format_cannot_hold_to_its_schema_is_forced_as_json(form, schema):
    plan = model(form).choice.plan("", [tool("f", {"properties": {"a": schema}})], "required")
    assert type(plan.structured_outputs) is StructuredOutputsParams


def test_a_name_with_an_underscore_may_end_the_reasoning():
    plan = model("glm45").choice.plan("<think>", [tool("_f", {})], "required")
    assert read(plan, ["Hm.\n<tool_call>_f</tool_call>"]) == ("Hm.", "", [("_f", "{}")])


def test_a_forced_call_may_end_the_reasoning():
    replies = [f"Hm.\n</think>\n\n{LOOK}", f"Hm.\n{LOOK}", f"Hm: {LOOK}", "Hm.\n</think>\n\nNo.", "Hm.\n"]
    assert admitted("qwen3_coder", replies, prompt="<think>\n") == [True, True, False, False, False]
    assert read(model("qwen3_coder").choice.plan("<think>", TOOLS, "required"), replies[1:2])[2] == [("look", "{}")]


@pytest.mark.parametrize(
    ("form", "reply", "other"),
    [
        (
            "hermes",
            '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>',
            '[{"name": "look", "arguments": {}}]',
        ),
        ("llama3_json", '{"name": "look", "parameters": {}}', '{"name": "look", "arguments": {}}'),
        ("mistral", "[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{}", "[TOOL_CALLS]look[ARGS]{}"),
        ("pythonic", "[look()]", "<|python_tag|>[look()]"),
    ],
)
def test_older_formats_are_forced_as_their_templates_write_them(form, reply, other):
    words = vocabularies()["tokens"]
    plan = Model(source(form), words).choice.plan("", TOOLS[1:], "required")
    grammar = words.compiler.compile(plan.structured_outputs)
    assert [words.admits(grammar, ChatPrompt(text)) for text in (reply, other)] == [True, False]
    assert read(plan, [reply]) == ("", "", [("look", "{}")])


@pytest.mark.parametrize(
    ("form", "name", "parameters", "before"),
    [
        ("qwen3_coder", "f", {"patternProperties": {"^a$": {"type": "integer"}}, "additionalProperties": False}, ""),
        ("qwen3_coder", "f", {"properties": {"a": {"type": "integer"}, "b>": {}}}, ""),
        ("openai", "f g", {"properties": {"a": {"type": "integer"}}}, f"{ANALYSIS}<|channel|>final<|message|>"),
    ],
)
def test_what_a_format_cannot_hold_is_forced_as_json(form, name, parameters, before):
    tools = [tool(name, parameters)]
    replies = [before + json.dumps({"name": name, "arguments": {"a": value}}) for value in (1, "b")]
    assert admitted(form, replies, tools, NamedTool(name)) == [True, False]
    assert read(model(form).choice.plan("", tools, NamedTool(name)), replies[:1])[1:] == ("", [(name, '{"a": 1}')])


@pytest.mark.parametrize("form", ["qwen3_coder", "openai"])
@pytest.mark.parametrize("schema", [{"$ref": "#/$defs/missing"}, {"type": "string", "pattern": "("}])
def test_a_schema_that_cannot_be_enforced_is_refused(form, schema):
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        admitted(form, [], [tool("f", {"properties": {"a": schema}})])


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_harmony_s_constraint_is_for_the_final_channel(kind):
    answer = StructuredOutputsParams(json={"type": "object"})
    finals = ["<|channel|>final<|message|>", f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>"]
    replies = [*(final + "{}" for final in finals), ANALYSIS + TO_LOOK + "{}", finals[0] + "No.", "{}", TO_LOOK + "[]"]
    assert admitted("openai", replies, choice="auto", kind=kind, answer=answer) == [True] * 3 + [False] * 3
    plan = model("openai", kind).choice.plan("", TOOLS, answer=answer)
    expected = [("", "{}", []), ("Hm.", "{}", []), ("Hm.", "", [("look", "{}")])]
    assert [read(plan, [*reply]) for reply in replies[:3]] == expected


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_harmony_s_recipient_stands_before_or_after_the_channel(kind):
    headers = ("<|channel|>commentary to=functions.look", " to=functions.look<|channel|>commentary")
    replies = [f"{header} {form}<|message|>{{}}" for header in headers for form in ("json", "<|constrain|>json")]
    assert all(admitted("openai", replies, kind=kind))


@pytest.mark.slow
@pytest.mark.parametrize("form", sorted(TEMPLATES.keys() - {"openai"}))
def test_beside_a_constraint_calls_are_in_the_model_s_format(form):
    tools = [*TOOLS, tool("odd", {"properties": {"a": {"type": "string", "pattern": "(?=a"}}})]
    answer = StructuredOutputsParams(choice=["yes"])
    (prompt, good), (_, bad), (_, odd) = (
        model(form).turn("", "", [call])
        for call in (("look_up", '{"count": 1}'), ("look_up", '{"count": -10}'), ("odd", '{"a": "b"}'))
    )
    prompt += "</think>"
    replies = ["yes", good.text, odd.text, bad.text, "no"]
    assert admitted(form, replies, tools, "auto", prompt=prompt, answer=answer) == [True] * 3 + [False] * 2
    plan = model(form).choice.plan(prompt, tools, answer=answer)
    assert [read(plan, [reply])[1:] for reply in replies[:2]] == [("yes", []), ("", [("look_up", '{"count": 1}')])]
