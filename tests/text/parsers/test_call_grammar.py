"""Beside a constraint, a reply is an answer or calls. The grammar and the parser must agree on which."""

import json
import random

import jsonschema
import numpy as np
import pytest

from octavo.errors import DeadEndError
from octavo.sampling.grammar import GrammarCompiler
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.reply_plan import ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer
from tests.text.test_reply_plan import source, tool

END_TOKEN_ID = 2
MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
    "<think>",
    "</think>",
]
VOLUME = {
    "properties": {"room": {"enum": ["hall", "a\n/é"]}, "level": {"$ref": "#/$defs/level"}, "on": {"type": "boolean"}},
    "required": ["level"],
    "$defs": {"level": {"enum": [3, 7]}},
}
TOOLS = [tool("turn", VOLUME), tool("turn_off")]
NAMED = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
CONSTRAINTS = [
    ({"json": NAMED}, '{"name": "turn"}'),
    ({"json": {"type": "array", "items": {"type": "boolean"}}}, "[true]"),
    ({"json": {"type": "string"}}, json.dumps('<tool_call>{"name": "turn_off", "arguments": {}}</tool_call></s>')),
    ({"json_object": True}, '{"name": "turn", "arguments": {"level": 7}}'),
    ({"regex": "(?s).*"}, " [turn] <tool_call> \n"),
    ({"choice": ["turn", "<to", "[", "{"]}, "<to"),
    ({"grammar": 'start: ("<" | "[") "t" "d"'}, "[td"),
]
TWO_CALLS = [("turn", {"level": 7}), ("turn_off", {})]
HERMES = '<tool_call>\n{"name": "turn", "arguments": {"level": 7}}\n</tool_call>\n'
HERMES += '<tool_call>{"name":"turn_off","arguments":{}}</tool_call>'
LLAMA = '{"name": "turn", "parameters": {"level": 7}}; {"name": "turn_off", "parameters": {}}'
REPLIES = [
    ("hermes", HERMES),
    (None, HERMES),
    ("llama3_json", LLAMA),
    ("llama3_json", "<|python_tag|>" + LLAMA),
    ("mistral", '[TOOL_CALLS][{"name": "turn", "arguments": {"level": 7}}, {"name": "turn_off", "arguments": {}}]'),
    ("mistral", '[TOOL_CALLS]turn[CALL_ID]a1b2c3d4e[ARGS]{"level": 7}[TOOL_CALLS]turn_off[CALL_ID]a1b2c3d4f[ARGS]{}'),
    (
        "mistral",
        '[TOOL_CALLS][{"name": "turn", "arguments": {"level": 7}, "id": "a1b2c3d4e"}, '
        '{"name": "turn_off", "arguments": {}, "id": "a1b2c3d4f"}]',
    ),
    ("mistral", '[TOOL_CALLS]turn[ARGS]{"level": 7}[TOOL_CALLS]turn_off[ARGS]{}'),
    ("pythonic", "[turn(level=7), turn_off()]"),
    ("pythonic", "<|tool_call_start|>[turn(level=7), turn_off()]<|tool_call_end|>"),
]


class Model:
    """A tokenizer, whose replies are dictated or sampled at random."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer.load(folder)
        self.size = self.tokenizer.backend.get_vocab_size()
        self.compiler = GrammarCompiler(self.tokenizer.to_json, self.size, [END_TOKEN_ID], token_ms=1000)

    def ask(self, form, constraint, tools=TOOLS, prompt="", is_parallel=True, reasoning_parser="none"):
        template = ChatTemplate({"default": source(form)}, {})
        choice = ParserChoice.detect(template, self.tokenizer, reasoning_parser=reasoning_parser)
        self.plan = choice.plan(prompt, tools, "auto", is_parallel, StructuredOutputsParams(**constraint))
        self.grammar = self.compiler.compile(self.plan.structured_outputs, self.plan.reasoning)

    def admits(self, text, has_markers=True):
        grammar, backend = self.grammar.copy(), self.tokenizer.backend
        try:
            for piece in [text] if has_markers else text:
                for token_id in backend.encode(piece, add_special_tokens=False).ids:
                    # A mask may hold only one way to cut a text into tokens, so only the last is judged.
                    grammar.allowed_bits()
                    grammar.accept(token_id)
            return bool(grammar.allowed_bits()[0] >> END_TOKEN_ID & 1)
        except DeadEndError:
            return False

    def sample(self, numbers):
        grammar, token_ids = self.grammar.copy(), []
        while END_TOKEN_ID not in token_ids:
            allowed = np.flatnonzero(np.unpackbits(grammar.allowed_bits().view(np.uint8), bitorder="little"))
            token_ids.append(int(numbers.choice(allowed)))
            grammar.accept(token_ids[-1])
        return b"".join(map(self.tokenizer.token_bytes, token_ids[:-1])).decode()

    def read(self, text):
        """The content and the calls, which are the same whole and a character at a time."""
        results = []
        for pieces in ([text], text):
            parser, content, calls = self.plan.new_parser(), "", {}
            for parsed in [*(parser.feed(piece, is_last=False) for piece in pieces), parser.feed("", is_last=True)]:
                content += parsed.content
                for piece in parsed.tool_calls:
                    calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
            results.append((content, [(name, json.loads(arguments)) for name, arguments in calls.values()]))
        assert results[0] == results[1]
        return results[0]


@pytest.fixture(scope="module", params=[[], MARKERS], ids=["text", "tokens"])
def model(request, make_folder):
    return Model(make_folder(additional_special_tokens=request.param))


@pytest.mark.parametrize(("form", "reply"), REPLIES)
@pytest.mark.slow
def test_each_format_goes_with_each_kind_of_constraint(model, form, reply):
    for constraint, answer in CONSTRAINTS:
        model.ask(form, constraint)
        assert model.admits(reply) and model.read(reply) == ("", TWO_CALLS), constraint
        assert model.admits(answer, has_markers=False) and model.read(answer) == (answer, []), constraint
        assert not model.admits(reply.replace("7", "8")), constraint
    assert not model.admits("Hello") and not model.admits(reply.replace("turn_off", "other"))
    model.ask(form, constraint, is_parallel=False)
    assert not model.admits(reply)


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "mistral", "pythonic"])
@pytest.mark.slow
def test_whatever_the_masks_allow_is_read_as_an_answer_or_as_valid_calls(model, form):
    answer = {"properties": {"name": {"enum": ["turn", "turn_off"]}}, "required": ["name"]}
    model.ask(form, {"json": answer})
    numbers, schemas, seen = random.Random(0), {"turn": VOLUME, "turn_off": {"maxProperties": 0}}, set()
    for _ in range(20):
        content, calls = model.read(model.sample(numbers))
        assert bool(content) != bool(calls)
        for name, value in calls or [(None, json.loads(content))]:
            jsonschema.validate(value, schemas.get(name, answer))
            seen.add(name)
    assert seen == {None, *schemas}


@pytest.mark.parametrize("reasoning_parser", ["none", "qwen3"])
def test_an_answer_may_begin_like_the_only_call_that_is_possible(model, reasoning_parser):
    model.ask("pythonic", CONSTRAINTS[1][0], TOOLS[:1], reasoning_parser=reasoning_parser)
    assert model.admits("[true]", has_markers=False)


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_reasoning_comes_before_either(model, prompt):
    model.ask("hermes", {"choice": ["yes"]}, prompt=prompt, reasoning_parser="qwen3")
    thought = "<think>Hm.</think>\n\n".removeprefix(prompt)
    assert [model.admits(thought + text) for text in ("yes", HERMES, "no")] == [True, True, False]
    assert (model.read(thought + "yes"), model.read(thought + HERMES)) == (("yes", []), ("", TWO_CALLS))


@pytest.mark.parametrize(
    ("form", "constraint", "answer", "reply"),
    [
        (
            "llama3_json",
            {"json": {"properties": {"name": {"type": "string"}, "parameters": {"type": "object"}}}},
            LLAMA.partition(";")[0],
            "<|python_tag|>" + LLAMA,
        ),
        ("pythonic", {"regex": r"\[turn_off\(\)\]"}, "[turn_off()]", REPLIES[-1][1]),
        ("hermes", {"choice": [HERMES]}, HERMES, REPLIES[4][1]),
    ],
)
def test_an_answer_that_is_meant_to_look_like_a_call_stays_an_answer(model, form, constraint, answer, reply):
    model.ask(form, constraint)
    assert model.admits(answer, has_markers=False) and model.read(answer) == (answer, [])
    assert model.admits(reply) and model.read(reply) == ("", TWO_CALLS)


@pytest.mark.parametrize(
    ("form", "template"),
    [("hermes", '<tool_call>{"name": "%s", "arguments": {"level": %s}}</tool_call>'), ("pythonic", "[%s(level=%s)]")],
)
@pytest.mark.parametrize(
    "level",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "(?=a"},
        {"$ref": "#/nowhere"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        json.loads('{"items":' * 200 + "{}" + "}" * 200),
    ],
    ids=range(5),
)
def test_a_schema_that_cannot_be_enforced_frees_only_its_own_tool(model, form, template, level):
    model.ask(form, {"choice": ["yes"]}, [*TOOLS, tool("odd", {"properties": {"level": level}, "required": ["level"]})])
    assert model.admits("yes") and model.admits(template % ("odd", "[1, 1]"))
    assert model.admits(template % ("turn", 7)) and not model.admits(template % ("turn", 8))


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "mistral", "pythonic"])
@pytest.mark.slow
def test_any_tool_can_be_called_whatever_its_name(model, form):
    name = 'say "NAME" \\ ID é'
    model.ask(form, {"choice": ["yes"]}, [tool(name)])
    numbers = random.Random(0)
    assert {called for _ in range(20) for called, _ in model.read(model.sample(numbers))[1]} == {name}


def test_a_pythonic_tool_that_takes_any_keyword(model):
    model.ask("pythonic", {"choice": ["yes"]}, [tool("f", {"type": "object"})])
    reply = '[f(a=[1, null], b={"c": "\\/"})]'
    assert model.admits(reply.replace("\\", "")) and model.read(reply) == (
        "",
        [("f", {"a": [1, None], "b": {"c": "/"}})],
    )
