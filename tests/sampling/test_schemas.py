"""A schema is read as it was meant: without its wrapper, with no keyword ignored, and with plain objects closed."""

import json
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from openai.lib._parsing import type_to_response_format_param
from openai.lib._tools import pydantic_function_tool

from octavo.errors import DeadEndError, InvalidRequestError
from octavo.sampling.grammar import GrammarCompiler
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.parsers.tool_schemas import call_schema, read_tools
from tests.support.tiny_models import tiny_tokenizer

END_TOKEN_ID = 2
NUMBER = {"type": "integer"}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    strays: list[Cat] | None = None
    notes: dict[str, Any] = {}


def plain(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, NUMBER), "required": list(names), **more}


def forced(parameters):
    return call_schema(read_tools([{"function": {"name": "f", "parameters": parameters}}]), allows_several=False)


@pytest.fixture(scope="module")
def admits():
    tokenizer = tiny_tokenizer()
    compiler = GrammarCompiler(tokenizer.backend_tokenizer.to_str, len(tokenizer), [END_TOKEN_ID])

    def check(schema, value, **options):
        grammar = compiler.compile(StructuredOutputsParams(json=schema, **options))
        for token_id in tokenizer.encode(json.dumps(value)):
            grammar.accept(token_id)
        try:
            return bool(grammar.allowed_bits()[0] >> END_TOKEN_ID & 1)
        except DeadEndError:
            return False

    return check


FORMAT, TOOL = type_to_response_format_param(Cat), pydantic_function_tool(Cat)


@pytest.mark.parametrize(
    "wrapper",
    [
        FORMAT["json_schema"],
        FORMAT,
        {"response_format": FORMAT},
        {"type": "json_schema", **FORMAT["json_schema"]},
        {"type": "json_object", "schema": Cat.model_json_schema()},
        TOOL,
        TOOL["function"],
        {"name": "cat", "description": "A cat", "input_schema": Cat.model_json_schema()},
    ],
)
def test_the_schema_within_a_wrapper_is_enforced(admits, wrapper):
    for value, is_valid in [({"kind": "cat"}, True), ({"kind": "cow"}, False)]:
        assert admits(wrapper, value) == admits(json.dumps(wrapper), value) == is_valid
        assert admits(forced(wrapper), {"name": "f", "arguments": value}) == is_valid


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"name": "Ada", "age": 36}, "no JSON schema.*properties"),
        ({"title": "Dune", "author": "string"}, "no JSON schema"),
        ({"name": "cat", "schema": json.dumps(plain("a"))}, "no JSON schema"),
        ({"city": {"type": "string"}}, "under 'city'"),
        ({"type": "object", "fields": {"a": NUMBER}}, "under 'fields'"),
        ({"type": "object", "name": "cat", "schema": plain("a")}, "under 'schema'"),
        ({"properties": {"pet": FORMAT["json_schema"]}}, "under 'schema'"),
        ({"type": "object", "propertes": {"a": NUMBER}}, "mean properties"),
        ({"type": "object", "properties": {"a": NUMBER}, "require": ["a"]}, "mean required"),
        ({"properties": {"a": {"type": "string", "max_length": 3}}}, "mean maxLength"),
        ({"$defs": {"a": {"enums": [1]}}, "properties": {"a": {"$ref": "#/$defs/a"}}}, "mean enum"),
        ({"properties": {"a": {"ref": "#"}}}, r"mean \$ref"),
    ],
)
def test_what_would_be_ignored_is_refused_with_the_remedy(admits, schema, words):
    with pytest.raises(InvalidRequestError, match=words):
        admits(schema, {})
    with pytest.raises(InvalidRequestError, match=f"tool 'f'.*{words}"):
        forced(schema)


@pytest.mark.parametrize("key", ["paramters", "input_schema"])
def test_a_tool_does_not_lose_its_parameters_to_their_name(key):
    with pytest.raises(InvalidRequestError, match="named `parameters`"):
        read_tools([{"function": {"name": "f", key: plain("a")}}])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({}, 1),
        (pydantic.RootModel[Any].model_json_schema(), [1]),
        (plain("schema", "propertes", name="a", strict=True), {"schema": 1, "propertes": 2}),
        (plain("a", note="n", propertyOrdering=["a"], **{"x-type": NUMBER}), {"a": 1}),
        ({"properties": {"a": {"widget": "box"}}, "default": {"requried": 1}}, {"a": None}),
        ({"$ref": "#/components/a", "components": {"a": plain("a")}}, {"a": 1}),
    ],
)
def test_annotations_and_the_names_of_properties_are_free(admits, schema, value):
    assert admits(schema, value)


@pytest.mark.parametrize(
    ("schema", "value", "invented"),
    [
        (Cat.model_json_schema(), {"kind": "cat"}, {"kind": "cat", "x": 1}),
        (Home.model_json_schema(), {"pet": {"kind": "dog"}, "notes": {"x": 1}}, {"pet": {"kind": "dog", "x": 1}}),
        (
            Home.model_json_schema(),
            {"pet": {"kind": "dog"}, "strays": [{"kind": "cat"}]},
            {"pet": {"kind": "dog"}, "strays": [{"kind": "cat", "x": 1}]},
        ),
        ({"anyOf": [plain("a"), plain("b")]}, {"b": 1}, {"b": 1, "x": 1}),
        ({"properties": {"p": {"allOf": [plain("a")]}}}, {"p": {"a": 1, "x": 1}}, {"x": 1}),
        ({"$ref": "#/components/a~1b", "components": {"a/b": plain("a")}}, {"a": 1}, {"a": 1, "x": 1}),
    ],
)
def test_plain_objects_are_closed_in_answers_and_in_calls(admits, schema, value, invented):
    jsonschema.validate(invented, schema)
    assert admits(schema, value) and not admits(schema, invented)
    assert admits(schema, invented, disable_additional_properties=False)
    assert admits(forced(schema), {"name": "f", "arguments": value})
    assert not admits(forced(schema), {"name": "f", "arguments": invented})


def holding(inner):
    return {"type": "object", "properties": {"p": inner}, "required": ["p"]}


BOTH = {"a": 1, "b": 2}
A = {"$ref": "#/$defs/a"}


@pytest.mark.parametrize("option", [None, True])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [plain("a"), plain("b")]}, BOTH),
        ({"allOf": [holding(plain("a")), holding(plain("b"))]}, {"p": BOTH}),
        ({"allOf": [A, plain("b")], "$defs": {"a": {"$ref": "#/$defs/c"}, "c": plain("a")}}, BOTH),
        ({"allOf": [{"$ref": "#a"}, plain("b")], "$defs": {"a": plain("a", **{"$anchor": "a"})}}, BOTH),
        ({"properties": {"p": {"allOf": [A, plain("b")]}, "q": A}, "$defs": {"a": plain("a")}}, {"p": BOTH}),
        ({"properties": {"q": A, "p": {"allOf": [A, plain("b")]}}, "$defs": {"a": plain("a")}}, {"p": BOTH}),
        (plain("a", anyOf=[plain("b"), plain("c")]), BOTH),
        ({**holding(plain("a")), "anyOf": [holding(plain("b"))]}, {"p": BOTH}),
        ({"required": ["b"], "anyOf": [plain("a")]}, BOTH),
        (plain("a", **{"$ref": "#/$defs/b", "$defs": {"b": plain("b")}}), BOTH),
        (plain("a", required=["a", "b"]), BOTH),
        (plain("a", minProperties=2), BOTH),
        (plain("a", additionalProperties=NUMBER), BOTH),
        (plain("a", enum=[BOTH]), BOTH),
    ],
)
def test_an_object_that_needs_other_keys_stays_open(admits, schema, value, option):
    jsonschema.validate(value, schema)
    assert admits(schema, value, **({} if option is None else {"disable_additional_properties": option}))
    assert admits(forced(schema), {"name": "f", "arguments": value})


def test_closing_does_not_hide_that_the_branches_of_a_one_of_overlap(admits):
    schema = {"oneOf": [plain("a"), plain("b", required=[])]}
    assert not jsonschema.Draft202012Validator(schema).is_valid({"a": 1})
    with pytest.raises(InvalidRequestError, match="oneOf"):
        admits(schema, {"a": 1})


def test_what_pydantic_writes_under_its_own_names_is_enforced_or_passed(admits):
    class Order(pydantic.BaseModel):
        count: int | float = pydantic.Field(multiple_of=2, ge=4)
        note: Any = pydantic.Field(json_schema_extra={"ui": {"type": "string"}, "when": "always"})

    assert [admits(Order, {"count": count, "note": 1}) for count in (2, 4, 5)] == [False, True, False]


def test_an_inner_object_with_no_properties_is_free_form(admits):
    empty = {"type": "object", "properties": {}}
    assert admits({"properties": {"data": empty}}, {"data": {"a": 1}}) and not admits(empty, {"a": 1})
