"""Structured output, judged by jsonschema, pydantic and re. The model is random, so only the grammar keeps it right."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from octavo import LLM, SamplingParams
from octavo.errors import InvalidRequestError
from octavo.sampling.grammar import GrammarCompiler
from octavo.sampling_params import GuidedDecodingParams, ReasoningSpan, StructuredOutputsParams
from tests.support.tiny_models import tiny_tokenizer


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    good: bool | None = None


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


WORD = {"type": "string", "maxLength": 6}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(outer=record(inner=record(flag={"type": "boolean"}), word=WORD)),
    record(colour={"enum": ["red", "grün", 3, None]}),
    {**record(a={"$ref": "#/$defs/size"}, b={"$ref": "#/$defs/size"}), "$defs": {"size": {"enum": ["S", "M"]}}},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(["id"], id={"const": 7}, note=WORD, ratio={"type": "number", "minimum": 0, "maximum": 1}),
    {"type": "array", "items": {"anyOf": [WORD, {"type": "null"}]}, "minItems": 2, "maxItems": 4},
    record(value={"type": "boolean"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(
        day={"type": "string", "format": "date"},
        pair={"type": "array", "prefixItems": [WORD, {"const": 1}], "items": False},
    ),
    Home.model_json_schema(),
]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama) as llm:
        yield llm


def generate(llm, constraint, **params):
    params = {"max_tokens": 300, "seed": 0, "n": 8, **params}
    constrained = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **params)
    return llm.generate("Answer:", constrained, use_tqdm=False)[0].outputs


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
@pytest.mark.slow
def test_twenty_samples_of_each_schema_validate(llm, schema):
    outputs = generate(llm, {"json": schema}, n=20)
    finished = [output.text for output in outputs if output.finish_reason != "length"]
    assert len(set(finished)) >= 15
    for text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/(ab|c)+"}, r"[0-9]{3}/(ab|c)+"),
        ({"choice": ["yes", 'yes, "but"', "龘🦜鬱"]}, 'yes|yes, "but"|龘🦜鬱'),
        ({"grammar": 'root ::= "(" item ("," item)? ")"\nitem ::= [a-c] | "x"'}, r"\([a-cx](,[a-cx])?\)"),
        ({"grammar": 'start: "go " DIGIT\nDIGIT: /[1-4]/'}, "go [1-4]"),
        ({"json": Cat, "disable_any_whitespace": True}, r'\{"kind":"cat","lives":[1-9]\}'),
        ({"json": '{"type": "array", "items": {"const": 1}, "maxItems": 2}', "whitespace_pattern": " "}, r"[\[\]1, ]+"),
        (
            {"json": {"properties": {"a": {"const": 1}}, "type": "object"}, "disable_additional_properties": True},
            r'\{\s*("a"\s*:\s*1\s*)?\}',
        ),
    ],
)
def test_other_constraints(llm, constraint, pattern):
    for output in generate(llm, constraint):
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def test_any_json_object(llm):
    closing = {llm.get_tokenizer().encode(text)[0]: 6 for text in '"}'}
    for output in generate(llm, {"json_object": True}, logit_bias=closing):
        assert isinstance(json.loads(output.text), dict)


def test_whitespace_cannot_loop(llm):
    [newline] = llm.get_tokenizer().encode("\n")
    [output] = generate(llm, {"json": record(ok={"type": "boolean"})}, n=1, logit_bias={newline: 100}, max_tokens=200)
    assert output.finish_reason == "stop"
    assert "\n" * 20 in output.text
    assert set(json.loads(output.text)) == {"ok"}


def test_the_old_name_and_a_min_tokens_that_the_grammar_cannot_reach(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["a"], backend="outlines"), min_tokens=5)
    assert llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].text == "a"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "string", "pattern": "^(ab$"}},
        {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": "{"},
        {"json": json.loads('{"items":' * 80 + "{}" + "}" * 80)},
        {"regex": "(a"},
        {"regex": "\ud800"},
        {"grammar": "root ::= missing"},
        {"grammar": "nonsense"},
        {"choice": []},
        {"regex": "a", "choice": ["a"]},
        {},
    ],
    ids=lambda constraint: ascii(constraint)[:40],
)
def test_what_cannot_be_enforced_is_refused(llm, constraint):
    with pytest.raises(InvalidRequestError) as refusal:
        generate(llm, constraint)
    assert refusal.value.field == "structured_outputs"


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize(
    ("is_open", "text", "is_valid"),
    [
        (False, "42", True),
        (False, "<think>\nany <b>text\n</think>\n\n42", True),
        (False, "<think>hm</think>no", False),
        (False, "<think>42", False),
        (True, "hm</think>42", True),
        (True, "42", False),
    ],
)
@pytest.mark.slow
def test_thinking_is_free_and_the_answer_is_not(markers_are_tokens, is_open, text, is_valid):
    tokenizer = tiny_tokenizer()
    if markers_are_tokens:
        tokenizer.add_tokens(["<think>", "</think>"])
    compiler = GrammarCompiler(tokenizer.backend_tokenizer.to_str, len(tokenizer), [2])
    grammar = compiler.compile(StructuredOutputsParams(regex=r"\d\d"), ReasoningSpan("<think>", "</think>", is_open))

    def follows(token_id):
        is_allowed = grammar.allowed_bits()[token_id // 32] >> token_id % 32 & 1
        grammar.accept(token_id)
        return is_allowed

    assert all(map(follows, [*tokenizer.encode(text), 2])) == is_valid


def test_logits_past_the_tokenizer_are_masked():
    tokenizer, end_token_id = tiny_tokenizer(), 2
    compiler = GrammarCompiler(tokenizer.backend_tokenizer.to_str, 1024, [end_token_id])
    bits = compiler.compile(StructuredOutputsParams(regex="a*")).allowed_bits()
    assert len(bits) == 1024 // 32
    allowed = {token_id for token_id in range(1024) if int(bits[token_id // 32]) >> token_id % 32 & 1}
    assert allowed == {end_token_id, tokenizer.convert_tokens_to_ids("a")}
