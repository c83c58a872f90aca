"""Constraints that would crash, stall or fill the server."""

import gc
import itertools
import json
import subprocess
import sys

import psutil
import pytest

from octavo import SamplingParams
from octavo.common import limited_subprocess
from octavo.errors import GenerationError, InvalidRequestError
from octavo.sampling import grammar
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.parsers.tool_schemas import call_schema
from tests.engine.fake_model import fake_parts
from tests.support.processes import survivors
from tests.support.tiny_models import tiny_tokenizer

CHAINS = """
import sys
from octavo.errors import InvalidRequestError
from octavo.sampling.grammar import GrammarCompiler
from octavo.sampling_params import StructuredOutputsParams

tokenizer = sys.stdin.buffer.read().decode()
compiler, count = GrammarCompiler(lambda: tokenizer, 1024, [2]), 20_000
links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)}
for constraint in [
    {"json": {"$ref": "#/$defs/d0", "$defs": {**links, f"d{count}": {}}}},
    {"grammar": "start: r0\\n" + "".join(f'r{n}: r{n + 1} | "x"\\n' for n in range(count)) + f'r{count}: "a"'},
    {"grammar": "start: R0\\n" + "".join(f'R{n}: "x" R{n + 1}?\\n' for n in range(count)) + f'R{count}: "a"'},
    {"grammar": "root ::= " + "(" * count + '"a"' + ")" * count},
    {"grammar": "start: " + "(" * count + '"a"' + ")" * count},
    {"regex": "(" * count + "a" + ")" * count},
    {"regex": "a"},
]:
    try:
        compiler.compile(StructuredOutputsParams(**constraint))
        print("compiled")
    except InvalidRequestError:
        print("refused")
"""


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def new_compiler(tokenizer, **limits):
    return grammar.GrammarCompiler(tokenizer.backend_tokenizer.to_str, len(tokenizer), [2], **limits)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return new_compiler(tokenizer)


def nested(depth):
    return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))


@pytest.mark.slow
def test_what_overflows_the_stack_is_refused(tokenizer):
    """In a process of its own, which a failure would kill."""
    description = tokenizer.backend_tokenizer.to_str().encode()
    result = subprocess.run([sys.executable, "-c", CHAINS], input=description, capture_output=True, check=True)
    assert result.stdout.split() == [b"refused"] * 6 + [b"compiled"]
    assert not result.stderr


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "a?" * 20_000},
        {"grammar": "root ::= r0\n" + "".join(f'r{n} ::= "x" r{n + 1}?\n' for n in range(9000)) + 'r9000 ::= "a"'},
    ],
    ids=["memory", "time"],
)
@pytest.mark.slow
def test_what_takes_too_much_to_compile_is_refused(compiler, monkeypatch, constraint):
    monkeypatch.setattr(limited_subprocess, "CPU_SECONDS", 0.5)
    with pytest.raises(InvalidRequestError, match="needs more than"):
        compiler.compile(StructuredOutputsParams(**constraint))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
        {"allOf": [{"$ref": "#"}, {"type": "object"}]},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]},
        "[" * 100_000,
    ],
    ids=["cycle", "itself", "product", "text"],
)
def test_cycles_and_blow_ups_are_refused(compiler, schema):
    with pytest.raises(InvalidRequestError):
        compiler.compile(StructuredOutputsParams(json=schema))


def test_the_trial_refuses_nothing_that_is_usual(compiler):
    links = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(100)}
    compiler.compile(StructuredOutputsParams(json={"$ref": "#/$defs/d0", "$defs": {**links, "d100": {}}}))
    compiler.compile(StructuredOutputsParams(grammar='start: <s> <[7]> <[^2]> "é"'))
    compiler.compile(StructuredOutputsParams(choice=[f"city {n}" for n in range(5000)]))


def test_the_depth_of_a_schema_is_a_setting(tokenizer, compiler):
    compiler.compile(StructuredOutputsParams(json=nested(64)))
    lenient = new_compiler(tokenizer, max_schema_depth=80)
    for schema in (nested(65), json.dumps(nested(65)), call_schema({"f": nested(65)}, allows_several=False)):
        with pytest.raises(InvalidRequestError, match=r"more than 64 deep.*--max-schema-depth"):
            compiler.compile(StructuredOutputsParams(json=schema))
        lenient.compile(StructuredOutputsParams(json=schema))


def test_the_engine_s_settings_reach_the_compiler():
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=nested(4)))
    with pytest.raises(InvalidRequestError, match="more than 3 deep"):
        fake_parts(max_schema_depth=3)[0].from_prompt("hi", params, "0")


@pytest.mark.parametrize(("mask_ms", "masks"), [(19, 1000), (31, 90), (1100, 1)])
def test_slow_masks_fail_their_own_request(compiler, monkeypatch, mask_ms, masks):
    constraint = StructuredOutputsParams(regex="a*")
    slow, other = compiler.compile(constraint), compiler.compile(constraint)
    ticks, done = itertools.count(), 0
    monkeypatch.setattr(grammar, "thread_time", lambda: next(ticks) * mask_ms / 1000)
    try:
        # Each copy is a sequence, and they have one account.
        while done < 1000:
            slow.copy().allowed_bits()
            done += 1
    except GenerationError as error:
        assert "--max-grammar-ms-per-token" in str(error)
    assert done == masks
    assert other.allowed_bits().any()


def test_an_ambiguous_grammar_is_ended(tokenizer):
    ambiguous = new_compiler(tokenizer, token_ms=0.2).compile(StructuredOutputsParams(grammar='start: s\ns: s s | "a"'))
    with pytest.raises(GenerationError, match="ms a token"):
        for _ in range(1000):
            ambiguous.allowed_bits()
            ambiguous.accept(tokenizer.convert_tokens_to_ids("a"))


@pytest.mark.slow
def test_requests_share_a_grammar_for_as_long_as_one_lives(tokenizer):
    before = set(psutil.Process().children())
    compiler = new_compiler(tokenizer)
    first, second = (compiler.compile(StructuredOutputsParams(regex="ab")) for _ in range(2))
    assert len(compiler._in_use) == 1
    first.accept(tokenizer.convert_tokens_to_ids("a"))
    assert (first.allowed_bits() != second.allowed_bits()).any()
    del first, second
    assert not compiler._in_use

    # A helper that has died is replaced, and the last one ends with its compiler.
    (helper,) = set(psutil.Process().children()) - before
    helper.kill()
    assert not survivors([helper])
    compiler.compile(StructuredOutputsParams(regex="c"))
    (helper,) = set(psutil.Process().children()) - before
    del compiler
    gc.collect()
    assert not survivors([helper])
