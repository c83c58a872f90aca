"""A forced call whose schema says more than a grammar can is held back, and is returned only if it fits."""

import ipaddress
import json
import random
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.tool_calls import read, vocabularies
from octavo.common import limited_subprocess
from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.parsers.string_patterns import FORMATS
from octavo.text.reply_plan import AllowedTools, NamedTool
from tests.text.parsers.test_model_formats import LOOK, call, model
from tests.text.test_reply_plan import tool

UUID = "0f8fad5b-d9cb-{}69f-a165-70867728950e"
NUMBERS = {"type": "object", "additionalProperties": {"type": "number"}}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def written_by_pydantic(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def text(pattern):
    return {"type": "string", "pattern": pattern}


# A schema, a value that fits, one that the grammar refuses, and one that only the check does. None: there is no such.
CASES = {
    "record": (NUMBERS | {"propertyNames": {"type": "string"}}, {"k": 1}, {"k": "b"}, None),
    "listed keys": (written_by_pydantic(dict[Literal["j", "k"], int]), {"k": 1}, {"l": 1}, None),
    "long keys": (NUMBERS | {"propertyNames": {"minLength": 2}}, {"kk": 1}, {"kk": "b"}, {"k": 1}),
    "path": (written_by_pydantic(Path), "a/b", None, None),
    "uuid4": (written_by_pydantic(pydantic.UUID4), UUID.format(4), UUID.format(1), None),
    "base64": (written_by_pydantic(pydantic.Base64Str), "YQ==", "YQ=", None),
    "ipv6": (written_by_pydantic(ipaddress.IPv6Address), "fe80::1", "fe80:::1", None),
    "network": (written_by_pydantic(ipaddress.IPv4Network), "10.0.0.0/8", None, "10.0.0.1/8"),
    "set": (written_by_pydantic(set[int]), [1, 2], ["b"], [1, 1]),
    "look-ahead": (text(r"^(?=.*\d)(?!a(b))[a-z\d]+$"), "c1", "C1", "ab1"),
    "Python's end": (
        written_by_pydantic(Annotated[str, pydantic.Field(pattern=re.compile(r"\bc\Z"))]),
        "c",
        "cd",
        "cc",
    ),
    "back-reference": (text(r"^(?<first>\p{L})\1$"), "éé", None, "éé\n"),
    "time without zone": (text(r"^\d\d:\d\d$") | {"format": "time"}, "12:30", "12", None),
    "float32": ({"type": "number", "minimum": 0, "maximum": 3.4e38, "multipleOf": 0.01}, 0.07, -1, 10**39),
    "overlap": ({"oneOf": [{"type": "integer"}, {"type": "integer", "minimum": 5}]}, 1, "b", 7),
    "never": ({"properties": {"n": {"not": {}}, "m": {}}}, {"m": 1}, {"n": 1}, None),
    "old tuple": ({"type": "array", "items": [{"type": "integer"}] * 2, "uniqueItems": True}, [1, 2], None, [1, 1]),
    "condition": (
        {"properties": {"k": {}}, "if": {"required": ["k"]}, "then": {"properties": {"l": {}}, "required": ["l"]}},
        {"k": 1, "l": 2},
        1,
        {"k": 1},
    ),
}


def forced(schema, form="qwen3_coder", choice="required"):
    tools = [tool("look", {}), tool("look_up", {"properties": {"a": schema}, "required": ["a"]})]
    return model(form).choice.plan("" if form == "openai" else "</think>", tools, choice)


def with_value(value):
    return call(f"<parameter=a>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "form", ["qwen3_coder", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gemma4", "openai"))]
)
def test_the_grammar_and_the_check_enforce_a_schema_between_them(form, name):
    schema, good, refused, caught = CASES[name]
    schema = {"type": "object", **schema} if "properties" in schema else schema
    words, plan = vocabularies()["tokens"], forced(schema, form)
    grammar = words.compiler.compile(plan.structured_outputs, plan.reasoning)

    def outcome(value):
        reply = model(form).turn("", "", [("look_up", json.dumps({"a": value}))])[1]
        if not words.admits(grammar, reply):
            return "refused"
        parsed = plan.new_parser().feed(reply.text, is_last=True)
        assert bool(parsed.fault) != bool(parsed.tool_calls)
        return "caught" if parsed.fault else json.loads(parsed.tool_calls[0].arguments)["a"]

    assert outcome(good) == good
    assert refused is None or outcome(refused) == "refused"
    assert caught is None or outcome(caught) == "caught"
    assert plan.checks_calls == (caught is not None)


def test_keys_that_match_a_pattern_are_enforced_in_json_and_checked_beside_other_tools():
    schema = NUMBERS | {"propertyNames": {"type": "string", "pattern": "^k+$"}}
    assert not forced(schema, choice=NamedTool("look_up")).checks_calls
    assert [len(read(forced(schema), [with_value({key: 1})])[2]) for key in ("kk", "l")] == [1, 0]


def test_calls_wait_from_the_first_that_is_checked():
    parser, reply = forced(UNIQUE).new_parser(), f"{LOOK}\n{with_value([1, 2])}\n{LOOK}"
    early = [piece for character in reply for piece in parser.feed(character, is_last=False).tool_calls]
    late = parser.feed("", is_last=True).tool_calls
    assert {piece.index for piece in early} == {0}
    assert [(piece.index, piece.name, piece.arguments) for piece in late] == [
        (1, "look_up", '{"a": [1, 2]}'),
        (2, "look", "{}"),
    ]


def test_a_fault_names_the_tool_the_keyword_and_the_place():
    parsed = forced(UNIQUE).new_parser().feed(f"{LOOK}\n{with_value([1, 1])}\n{LOOK}", is_last=True)
    assert [piece.name for piece in parsed.tool_calls] == ["look"]
    assert all(words in parsed.fault for words in ("'look_up'", "`uniqueItems`", "$.a"))


def test_a_call_that_ends_the_reasoning_is_checked_too():
    plan = model("qwen3_coder").choice.plan("<think>", [tool("look_up", {"properties": {"a": UNIQUE}})], "required")
    good, bad = (plan.new_parser().feed(f"Hm.\n{with_value([1, last])}", is_last=True) for last in (2, 1))
    assert (len(good.tool_calls), good.fault, bad.tool_calls, bad.reasoning) == (1, "", [], "Hm.") and bad.fault


@pytest.mark.slow
def test_a_pattern_that_backtracks_without_end_fails_its_own_call(monkeypatch):
    monkeypatch.setattr(limited_subprocess, "CPU_SECONDS", 1)
    plan = forced(text(r"^(?=a)(a|aa)+\1b$"))
    assert "could not be checked" in plan.new_parser().feed(with_value("a" * 99 + "cb"), is_last=True).fault
    assert read(plan, [with_value("aab")])[2] == [("look_up", '{"a": "aab"}')]


def test_no_reference_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        with pytest.raises(InvalidRequestError, match=r"'look_up' .* fetches no schema"):
            forced(schema, choice=NamedTool("look_up"))
        plan = forced(schema)
        vocabularies()["tokens"].compiler.compile(plan.structured_outputs)
        assert read(plan, [LOOK])[2] == [("look", "{}")]
        assert "could not be checked" in plan.new_parser().feed(with_value(1), is_last=True).fault
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("schema", [{"allOf": [text("^a$"), text("^b$")]}, {"enum": []}, {"type": "text"}, text("(")])
def test_a_faulty_schema_is_refused_only_if_it_is_alone(schema):
    with pytest.raises(InvalidRequestError, match="'look_up' cannot be enforced"):
        forced(schema, choice=NamedTool("look_up"))
    vocabularies()["tokens"].compiler.compile(forced(schema).structured_outputs)
    assert forced(schema).new_parser().feed(with_value("a"), is_last=True).fault


@pytest.mark.parametrize("name", ["set", "path", "look-ahead"])
def test_an_answer_s_schema_is_not_loosened(name):
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        vocabularies()["tokens"].compiler.compile(StructuredOutputsParams(json=CASES[name][0]))


def test_the_pattern_of_ipv6_agrees_with_python():
    numbers = random.Random(0)
    for _ in range(2000):
        address = ":".join(numbers.choices(["", "1", "fe80"], [1, 4, 4], k=numbers.randint(2, 10)))
        try:
            is_valid = bool(ipaddress.IPv6Address(address).version)
        except ValueError:
            is_valid = False
        assert bool(re.fullmatch(FORMATS["ipv6"], address)) == is_valid, address


def test_allowed_tools():
    words, other = vocabularies()["tokens"], model("qwen3_coder").turn("", "", [("look_up", '{"a": [1]}')])[1]
    grammar = words.compiler.compile(forced(UNIQUE, choice=AllowedTools(("look",), True)).structured_outputs)
    assert [words.admits(grammar, reply) for reply in (type(other)(LOOK), other)] == [True, False]
    plan, reply = forced(UNIQUE, choice=AllowedTools(("look",), False)), f"Well.\n{other.text}\n{LOOK}\n{other.text}"
    assert read(plan, [reply]) == read(plan, [*reply]) == ("", "Well.", [("look", "{}")])
    with pytest.raises(InvalidRequestError, match="names 'gone'"):
        forced(UNIQUE, choice=AllowedTools(("look", "gone"), False))
