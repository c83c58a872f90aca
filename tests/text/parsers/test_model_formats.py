"""Each model's own format: what its template writes is read back, and so is what the model gets wrong."""

import cProfile
import json
import random
from functools import cache

import pytest

from benchmarks.tool_calls import CASES, THOUGHT, TOOLS, Model, read, vocabularies
from octavo.errors import ConfigurationError
from octavo.text.parsers.call_formats import CALL_FORMATS
from octavo.text.reply_plan import ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from tests.support.call_templates import TEMPLATES
from tests.text.test_reply_plan import tool

CONVERTED = ["qwen3_coder", "seed_oss", "glm45", "hy_v3", "minimax_m2", "deepseek_v4", "gemma4"]
QUESTION = {"role": "user", "content": "Why?"}
LOOK = "<tool_call>\n<function=look>\n</function>\n</tool_call>"
TO_LOOK = "<|channel|>commentary to=functions.look <|constrain|>json<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@cache
def model(form, kind="tokens"):
    return Model(TEMPLATES[form], vocabularies()[kind])


def parse(form, text, tools=TOOLS, prompt="", kinds=("text", "tokens")):
    """The same in pieces of any size, and whether or not the tags are tokens."""
    plans = [model(form, kind).choice.plan(prompt, tools) for kind in kinds]
    reasoning, content, calls = whole = read(plans[0], [text])
    for size in (1, 2, 7):
        assert (
            read(plans[size % len(plans)], [text[start : start + size] for start in range(0, len(text) + 1, size)])
            == whole
        )
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def call(parameters, ending="</function>\n</tool_call>"):
    return f"<tool_call>\n<function=look_up>\n{parameters}{ending}"


def render(form, messages, **options):
    return model(form).template.render(messages, **options)


@pytest.mark.parametrize("form", TEMPLATES)
def test_the_format_is_detected(form):
    assert model(form).choice.tool_format == form


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        pytest.param(form, kind, marks=[] if (form, kind) == ("qwen3_coder", "tokens") else pytest.mark.slow)
        for form in TEMPLATES
        for kind in ("text", "tokens")
    ],
)
def test_a_rendered_call_is_read_rendered_again_and_admitted(form, kind):
    assert not list(model(form, kind).faults(splits_everywhere=False))


@pytest.mark.parametrize("form", CONVERTED)
def test_a_reply_that_is_cut_anywhere_has_valid_arguments(form):
    arguments = {"text": 'a\n"b', "count": 12, "items": [{"on": True}]}
    prompt, reply = model(form).turn(THOUGHT, "", [("look_up", json.dumps(arguments))])
    plan = model(form).choice.plan(prompt, TOOLS)
    for length in range(len(reply.text)):
        _, content, calls = read(plan, [reply.text[:length]])
        if calls:
            assert not content and arguments["text"].startswith(json.loads(calls[0][1]).get("text", ""))


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "null", '"null"'),
        ({"type": "number"}, "1.50", "1.50"),
        ({"type": "number"}, " 5 ", "5"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "integer"}, "1,000", '"1,000"'),
        ({"type": "int"}, "3", "3"),
        ({"type": "boolean"}, "TRUE", "true"),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"type": ["string", "integer"]}, "1_0", '"1_0"'),
        ({"type": ["string", "array"]}, "[a]", '"[a]"'),
        ({"type": ["string", "array"]}, "['a', None]", '["a", null]'),
        ({"type": "string", "nullable": True}, "None", "null"),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "integer"}]}, "2", "2"),
        ({"oneOf": [{"const": "2"}, {"type": "boolean"}]}, "2", '"2"'),
        ({"$ref": "#"}, '{"a":1}', '{"a":1}'),
        ({"$ref": "#/properties/a"}, "2", "2"),
        ({"$ref": "#/nowhere"}, "b", '"b"'),
        ({"type": {}, "enum": 3, "anyOf": 4}, "2", "2"),
    ],
)
def test_the_schema_types_bare_text(schema, text, expected):
    plan = model("qwen3_coder").choice.plan("", [tool("look_up", {"type": "object", "properties": {"a": schema}})])
    reply = call(f"<parameter=a>\n{text}\n</parameter>\n")
    for pieces in ([reply], [*reply]):
        assert read(plan, pieces) == ("", "", [("look_up", f'{{"a": {expected}}}')])


@pytest.mark.slow
def test_unions_that_multiply_are_given_up():
    wide = {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}
    tools = [tool("look_up", {"properties": {"a": wide}})]
    assert parse("qwen3_coder", call("<parameter=a>\n1\n</parameter>\n"), tools)[2] == [("look_up", {"a": 1})]
    forced = model("qwen3_coder").choice.plan("", tools, "required")
    vocabularies()["tokens"].compiler.compile(forced.structured_outputs)
    assert forced.checks_calls


@pytest.mark.parametrize(
    ("form", "text", "sent"),
    [
        ("qwen3_coder", call("<parameter=text>\na\nb", ""), '{"text": "a\\nb'),
        ("qwen3_coder", call("<parameter=note>\nNone of", ""), '{"note": "None of'),
        ("gemma4", '<|tool_call>call:look_up{items:[{id:<|"|>a b', '{"items": [{"id": "a b'),
        ("openai", TO_LOOK + '{"a":"b', '{"a":"b'),
    ],
)
def test_strings_stream_as_they_are_written(form, text, sent):
    (piece,) = model(form).choice.plan("", TOOLS).new_parser().feed(text, is_last=False).tool_calls
    assert piece.arguments == sent


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (call("<parameter=text>a</parameter> <parameter=count>1</parameter>"), "", {"text": "a", "count": 1}),
        (call("<parameter=text>\na\n<parameter=count>\n1\n"), "", {"text": "a", "count": 1}),
        (
            call("<parameter=text>\na\n<parameter=b>\n</function>\n</parameter>\n"),
            "",
            {"text": "a\n<parameter=b>\n</function>"},
        ),
        (call("<parameter=text>\n</parameter>\n</parameter>\n"), "", {"text": "</parameter>"}),
        (call("<parameter=text>\na</parameter>\n</parameter>\n"), "", {"text": "a</parameter>"}),
        (call("<parameter=other>\n[1]\n</parameter>\n", "</tool_call> Done."), "Done.", {"other": [1]}),
        ("So:\n" + call("").removeprefix("<tool_call>\n"), "So:", {}),
        ('<tool_call>\n{"name": "look_up", "arguments": {"count": 1}}\n</tool_call>', "", {"count": 1}),
    ],
)
def test_slips_in_xml(text, content, arguments):
    assert parse("qwen3_coder", text) == ("", content, [("look_up", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("qwen3_coder", "Write <function=look> or <function=other>\n</function>."),
        ("glm45", "Write <tool_call>a name, and then <arg_key>."),
        ("gemma4", "call:other{a:1} is a thought"),
    ],
)
def test_talk_of_calls_is_content(form, text):
    assert parse(form, text, kinds=["text"]) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        (f"Hm.\n{LOOK}\n{LOOK}\n", "Hm.", "", 2),
        (f"Hm.\n{LOOK}\n</think>\n", "Hm.", "", 1),
        (f"{LOOK}\nNo.\n{LOOK}", f"{LOOK}\nNo.", "", 1),
        (f"{LOOK}\n</think>\n\n{LOOK}", LOOK, "", 1),
        (f"{LOOK}</think>No.", LOOK, "No.", 0),
        (f"`<tool_call>` it is.\n{LOOK}", "`<tool_call>` it is.", "", 1),
        (
            "<tool_call>\n<function=look>\n<parameter=a>\n</think>No.",
            "<tool_call>\n<function=look>\n<parameter=a>",
            "No.",
            0,
        ),
        (LOOK.replace("look", "other"), LOOK.replace("look", "other"), "", 0),
    ],
)
def test_calls_within_reasoning_count_only_at_its_end(text, reasoning, content, count):
    assert parse("qwen3_coder", text, prompt="<think>\n", kinds=["text"]) == (
        reasoning,
        content,
        [("look", {})] * count,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\nHm.\n<channel|>call:look{}", ("Hm.", "", [("look", {})])),
        ("<|channel>thought\nHm.<|tool_call>call:look{}<tool_call|>", ("Hm.", "", [("look", {})])),
        ("thought\n<channel|>Yes<channel|>", ("", "Yes", [])),
        (
            """<|tool_call>call:f{ a : b c, "d":"e\\n", <|"|>f:<|"|>:[-1.5,null,'g'],<tool_call|><|tool_response>""",
            ("", "", [("f", {"a": "b c", "d": "e\n", "f:": [-1.5, None, "g"]})]),
        ),
        ('<|tool_call>call:f{a:<|"|>b<|"|>c<|"|>}<tool_call|>', ("", "", [("f", {"a": 'b<|"|>c'})])),
    ],
)
@pytest.mark.parametrize("thinks", [False, True])
def test_gemma_s_turn_goes_on_after_a_result(text, expected, thinks):
    earlier = {"role": "assistant", "reasoning": "So.", "tool_calls": [{"function": {"name": "look"}}]}
    for messages in ([QUESTION], [QUESTION, earlier, {"role": "tool", "content": "Dry"}]):
        prompt = render("gemma4", messages, variables={"enable_thinking": thinks})
        assert parse("gemma4", text, prompt=prompt) == expected
    assert model("gemma4").choice.plan(prompt, TOOLS, "required").reasoning is not None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|> A\n", ("Hm.", " A\n", [])),
        (f"{ANALYSIS}{ANALYSIS}{TO_LOOK}{{}}<|call|>", ("Hm.\n\nHm.", "", [("look", {})])),
        (" to=functions.look<|channel|>commentary json<|message|>", ("", "", [("look", {})])),
        ('<|channel|>analysis to=look code<|message|>{"a":"<|end|>"}', ("", "", [("look", {"a": "<|end|>"})])),
        ("<|channel|>commentary to=functions.look<|channel|>commentary<|message|>{}", ("", "", [("look", {})])),
        (f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{TO_LOOK}{{}}", ("", "So.", [("look", {})])),
        ("<|channel|>commentary<|message|>A<|channel|>final<|message|> B<|end|><|start|>assis", ("", "A\n\n B", [])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        ("<|channel|>final Yes.<|return|>", ("", "Yes.", [])),
        ("<|channel|>commentary to=functions.lo", ("", "", [])),
        (" to", ("", "", [])),
        (" today", ("", " today", [])),
    ],
)
def test_harmony(text, expected):
    assert parse("openai", text) == expected


def test_harmony_goes_on_within_an_answer():
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    prompt = render("openai", messages, add_generation_prompt=False, continue_final_message=True)
    assert parse("openai", " to=", prompt=prompt) == ("", " to=", [])
    forced = model("openai").choice.plan(prompt, TOOLS, "required")
    assert read(forced, ['[{"name": "look", "arguments": {}}]'])[2] == [("look", "{}")]


def test_granite_s_answer_loses_its_tags():
    assert "<response>" in render("granite", [QUESTION], variables={"enable_thinking": True})
    assert parse("granite", "<think>Hm.</think><response>\nYes.</response>") == ("Hm.", "Yes.", [])
    assert parse("granite", "<think>Hm.</think>\n  Yes.") == ("Hm.", "  Yes.", [])


def test_lfm_s_unescaped_strings():
    text = "<|tool_call_start|>[look_up(text='it's\n\\d', count=1)]<|tool_call_end|>"
    assert parse("lfm2", text) == ("", "", [("look_up", {"text": "it's\n\\d", "count": 1})])


@pytest.mark.parametrize(
    ("form", "written"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:look{}<tool_call|>"),
        ("openai", f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.look<"),
        ("mistral", "[THINK]Hm.[/THINK]So.[TOOL_CALLS]look[ARGS]{}"),
    ],
)
def test_reasoning_and_text_come_back_where_the_model_wrote_them(form, written):
    reply = {"role": "assistant", "reasoning": "Hm.", "content": "So.", "tool_calls": [{"function": {"name": "look"}}]}
    options = {"tools": TOOLS, "variables": {"enable_thinking": True}}
    prompt = render(form, [QUESTION, reply, {"role": "tool", "content": "Dry"}], **options)
    assert prompt.startswith(render(form, [QUESTION], **options) + written)


def test_gemma_is_shown_a_parameter_that_is_named_like_a_keyword():
    tools = [tool("f", {"properties": {"description": {"type": "string"}}})]
    assert render("gemma4", [QUESTION], tools=tools).startswith("f (description )(user)")


def test_smollm3_gets_the_tools_under_its_own_name():
    source = '{% if xml_tools %}{{ xml_tools | tojson }} <tool_call>{"name": ...{% endif %}{{ messages[0].content }}'
    template = ChatTemplate({"default": source}, {})
    assert template.traits(source).call_format == "hermes"
    assert template.render([QUESTION], tools=TOOLS).startswith(json.dumps(TOOLS))


@pytest.mark.parametrize(
    ("content", "expected"),
    [("m.content", "<think>\nHm.\n</think>\n<tool_call>"), ("m.content.split('</think>')[-1]", "Hm.\n<tool_call>")],
)
def test_reasoning_comes_back_in_its_tags_unless_the_template_cuts_them_out(content, expected):
    source = "Use <think>.{% for m in messages %}({{ m.role }}){{ " + content + " }}{% endfor %}"
    reply = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": {"name": "look"}}]}
    prompt = ChatTemplate({"default": source}, {}).render(
        [QUESTION, reply, {"role": "tool", "content": "A"}], tools=TOOLS
    )
    assert "(assistant)" + expected in prompt.replace("\n\n", "\n")


def test_arguments_that_are_no_json_can_be_sent_back():
    assert 'INVALID_JSON": "{\\"a' in model("openai").turn("", "", [("look", '{"a')])[1].text


def test_vllm_s_names():
    def detect(**names):
        return ParserChoice.detect(ChatTemplate({"default": "{{ 1 }}"}, {}), vocabularies()["text"].tokenizer, **names)

    names = {"qwen3_xml": "qwen3_coder", "glm47": "glm45", "granite4": "hermes"}
    assert {name: detect(tool_call_parser=name).tool_format for name in names} == names
    assert detect(reasoning_parser="openai_gptoss").tool_format == "openai"
    assert read(detect(tool_call_parser="openai").plan("", None), [ANALYSIS])[0] == "Hm."
    older = detect(reasoning_parser="granite").plan("", None)
    assert read(older, ["Here is my thought process:\nHm.\nHere is my response:\nYes."]) == ("Hm.", "Yes.", [])
    with pytest.raises(ConfigurationError, match="openai_gptoss"):
        detect(tool_call_parser="openai", reasoning_parser="none")


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_damaged_reply_reads_the_same_in_pieces(form):
    numbers = random.Random(0)
    prompt, reply = model(form).turn(THOUGHT, "", [("look_up", json.dumps(CASES["nesting"] | {"note": "a"}))])
    plan = model(form).choice.plan(prompt, TOOLS)
    parts = reply.text.replace("<", "\0<").replace(">", ">\0").replace(",", "\0,").split("\0")
    for _ in range(40):
        kept = [numbers.choice(parts) if numbers.random() < 0.15 else part for part in parts]
        text = "".join(part for part in kept * numbers.randint(1, 2) if numbers.random() < 0.9)
        whole, size = read(plan, [text]), numbers.randint(1, 9)
        assert read(plan, [text[start : start + size] for start in range(0, len(text) + 1, size)]) == whole, text
        if CALL_FORMATS[form].syntaxes[0].notation != "json":
            assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2]), text


@pytest.mark.parametrize(
    ("form", "opening", "repeated"),
    [
        ("qwen3_coder", call("<parameter=note>\n", ""), "a"),
        ("qwen3_coder", call("<parameter=text>\n", ""), "</parameter>\n\n<parameter=a"),
        ("qwen3_coder", call("<parameter=anything>\n", ""), "["),
        ("qwen3_coder", "<think>", LOOK + "a"),
        ("gemma4", "<|tool_call>call:f{a:", "["),
        ("openai", "", "<|channel|>"),
        ("openai", "", ANALYSIS),
    ],
)
def test_the_work_is_linear(form, opening, repeated):
    def steps(count):
        profile = cProfile.Profile()
        profile.runcall(read, model(form).choice.plan("", TOOLS), [opening, *[repeated] * count])
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(500) < 10.5 * steps(50)
