import json
import re

import jsonschema
import llguidance
import pytest

from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.reply_plan import NamedTool, ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

CALLS = {
    "hermes": "<tool_call>{{ call.function | tojson }}</tool_call>",
    "llama3_json": '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }} }',
    "mistral": "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}",
    "pythonic": "[{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{% endfor %})]",
    None: "<tool_call><function={{ call.function.name }}>{{ call.function.arguments }}</tool_call>",
}
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
QUESTION = {"role": "user", "content": "Louder"}


def source(form):
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.tool_call_id }}{{ m.content }}"
        "{% for call in m.tool_calls %}" + CALLS[form] + "{% endfor %}{% endfor %}<assistant>"
    )


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def history(arguments='{"level": 7}'):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Done"}
    return [QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.fixture(scope="module")
def tokenizer(make_folder):
    return Tokenizer.load(make_folder(additional_special_tokens=["[TOOL_CALLS]", "[ARGS]"]))


@pytest.fixture
def detect(tokenizer):
    return lambda text, **names: ParserChoice.detect(ChatTemplate({"default": text}, {}), tokenizer, **names)


def render(text, messages, **options):
    return ChatTemplate({"default": text}, {}).render(messages, **options)


@pytest.mark.parametrize("form", [form for form in CALLS if form])
def test_a_rendered_call_is_detected_and_parsed_back(detect, form):
    choice = detect(source(form))
    plan = choice.plan("", [tool("f")])
    reply = render(source(form), history(), tools=[tool("f")]).split("<assistant>")[1].partition("<tool>")[0]
    (call,) = plan.new_parser().feed(reply, is_last=True).tool_calls
    assert (choice.tool_format, call.name, json.loads(call.arguments)) == (form, "f", {"level": 7})
    assert plan.keeps_special_tokens == bool(re.fullmatch("[A-Za-z0-9]{9}", call.id)) == (form == "mistral")
    assert choice.plan("", [tool("f")], "none").new_parser() is choice.plan("", None).new_parser() is None


def test_foreign_ids_are_shortened_alike_for_mistral():
    assert re.search(r"\[CALL_ID\](\w{9})\[ARGS\].*<tool>\1Done", render(source("mistral"), history()))


def test_names_override_and_unknown_ones_are_refused(detect):
    choice = detect(source("hermes"), tool_call_parser="llama4_json", reasoning_parser="qwen3")
    assert (choice.tool_format, choice.reasoning_format.end) == ("llama3_json", "</think>")
    assert detect(PLAIN + "<think>", reasoning_parser="none").reasoning_format is None
    assert detect(PLAIN).for_template(source("pythonic")).tool_format == "pythonic"
    for flag in ("tool_call_parser", "reasoning_parser"):
        with pytest.raises(ConfigurationError, match=r"'marble'.*mistral"):
            detect(PLAIN, **{flag: "marble"})


def test_auto_is_refused_for_an_unknown_format(detect):
    with pytest.raises(InvalidRequestError, match="required") as caught:
        detect(source(None)).plan("", [tool("f")])
    assert caught.value.field == "tool_choice"
    assert detect(source(None)).plan("", [tool("f")], "required").structured_outputs is not None


def test_a_template_that_ignores_tools_is_made_up_for(detect, caplog):
    prompt = render(PLAIN, [*history(), history()[-1], QUESTION], tools=[tool("offered")])
    _, question, reply, results, _ = re.split("<user>|<assistant>", prompt)
    assert '"offered"' in question and question.endswith("Louder")
    assert results == "<tool_response>\nDone\n</tool_response>\n" * 2 + "Louder"
    (call,) = detect(PLAIN).plan(prompt, [tool("offered")]).new_parser().feed(reply, is_last=True).tool_calls
    assert (call.name, call.arguments) == ("f", '{"level": 7}')
    assert "ignores tools" in caplog.text


def test_tools_on_which_the_template_fails_are_described_and_their_calls_read(detect):
    text = "{% for t in tools or [] %}{{ t.function.parameters.properties.a.type + '' }}{% endfor %}" + source(
        "mistral"
    )
    tools = [tool("f", {"properties": {"a": {"anyOf": [{"type": "string"}]}}})]
    prompt = render(text, [QUESTION], tools=tools)
    reply = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert "anyOf" in prompt and detect(text).plan(prompt, tools).new_parser().feed(reply, is_last=True).tool_calls


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<user>a<assistant>", False),
        ("<user><think>a<assistant>", False),
        ("<user>a<assistant><think>b</think>c<user>d<assistant>", False),
        ("<user>a<assistant><think>\n", True),
        ("<user>a<assistant><think>Let me", True),
        ("<user>a<assistant><think>\n\n</think>\n\n", None),
        ("<user>a<assistant><think>b</think>It is", None),
    ],
)
def test_the_prompt_opens_or_closes_the_block(detect, prompt, is_open):
    span = detect(PLAIN + "<think>\n").plan(prompt, None).reasoning
    assert (span and span.is_open) is is_open


def test_templates_get_reasoning_documents_and_text_arguments():
    text = "{{ messages[0].reasoning }}{{ messages[0].reasoning_content }}{{ documents[0].title }}"
    for name in ("reasoning", "reasoning_content"):
        assert render(text, [{"role": "assistant", name: "a"}], variables={"documents": [{"title": "b"}]}) == "aab"
    text = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
    assert render(text + "{% endfor %}{% endfor %}", history()) == 'f{"level": 7}'


@pytest.mark.parametrize("arguments", [[1], 3])
def test_bad_arguments_in_the_history_are_named(arguments):
    with pytest.raises(InvalidRequestError) as caught:
        render(PLAIN, history(arguments))
    assert caught.value.field == "messages[1].tool_calls[0].function.arguments"


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        (None, "required", "tools"),
        ([tool("f")], NamedTool("g"), "tool_choice"),
        ([tool("f")], "any", "tool_choice"),
        ([{"type": "web_search"}], "auto", "tools[0].type"),
        ([{"type": "function"}], "auto", "tools[0].function"),
        ([tool("f"), tool("f")], "auto", "tools[1].function.name"),
        ([tool("f", "{}")], "auto", "tools[0].function.parameters"),
        ([tool("f", {"type": "string"})], "auto", "tools[0].function.parameters.type"),
    ],
)
def test_bad_tools_are_named(detect, tools, choice, field):
    with pytest.raises(InvalidRequestError) as caught:
        detect(PLAIN).plan("", tools, choice)
    assert caught.value.field == field


TOOLS = [
    tool("a", {"properties": {"default": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"enum": [1, {"$ref": "#"}]}}}),
    tool("b", {"properties": {"x": {"$ref": "#/definitions/X"}}, "definitions": {"X": {"type": "string"}}}),
    tool("c", {"$id": "urn:c", "properties": {"next": {"$ref": "#"}, "same": {"$ref": "urn:c#/properties/next"}}}),
    tool("d"),
]


@pytest.mark.parametrize(
    ("name", "arguments", "is_valid"),
    [
        ("a", {"default": {"$ref": "#"}}, True),
        ("a", {"default": "s"}, False),
        ("b", {"x": "s"}, True),
        ("b", {"x": 1}, False),
        ("c", {"next": {"next": {}}, "same": {}}, True),
        ("c", {"next": 1}, False),
        ("d", {}, True),
        ("d", {"x": 1}, False),
    ],
)
def test_forced_schemas_keep_each_tools_references(detect, name, arguments, is_valid):
    call = {"name": name, "arguments": arguments}
    for choice, is_parallel, reply, others in [
        ("required", True, [call, call], [[], call]),
        ("required", False, call, [[call]]),
        (NamedTool(name), True, call, [{**call, "name": "b" if name == "a" else "a"}]),
    ]:
        plan = detect(source(None)).plan("", TOOLS, choice, is_parallel)
        schema = plan.structured_outputs.json
        validator = jsonschema.Draft202012Validator(schema)
        assert validator.is_valid(reply) == is_valid
        assert not any(map(validator.is_valid, others))
        assert not llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(schema))
        piece = plan.new_parser().feed(json.dumps(reply), is_last=True).tool_calls[-1]
        assert (piece.name, json.loads(piece.arguments)) == (name, arguments)


def test_beside_a_constraint_a_call_that_is_cut_short_is_no_content(detect):
    plan = detect(source("hermes")).plan("", [tool("f")], answer=StructuredOutputsParams(choice=["yes", "no"]))
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for reply in (call[:-5], call + '\n<tool_call>\n{"name":'):
        parsed = plan.new_parser().feed(reply, is_last=True)
        assert (parsed.content, len(parsed.tool_calls)) == ("", 1)
